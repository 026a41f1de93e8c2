"""Optional. `steadytrain.fit` and `steadytrain.load`, for a notebook or a script."""
