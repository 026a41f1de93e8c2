# One process, or DDP under torchrun.
_target_: steadytrain.engine.Parallel
# false saves a little, if every step uses every parameter
find_unused_parameters: ${oc.select:tuned.find_unused_parameters,true}
timeout_minutes: null  # for which the others wait for a process that hangs; default: 120
