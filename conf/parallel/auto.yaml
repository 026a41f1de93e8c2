# One process, or DDP under torchrun.
_target_: steadytrain.engine.Parallel
find_unused_parameters: true  # false saves a little, if every step uses every parameter
