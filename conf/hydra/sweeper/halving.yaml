# For search=halving, which has the settings.
_target_: hydra_plugins.steadytrain.Halving
max_batch_size: null
params: null
