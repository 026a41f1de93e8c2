"""`steadytrain.fit` and `steadytrain.load`, for a notebook or a script. The command line works without them."""
