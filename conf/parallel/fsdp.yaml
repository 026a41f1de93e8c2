# Shards parameters, optimizer state and averages over the processes of torchrun.
_target_: steadytrain.engine.FullySharded
timeout_minutes: null  # for which the others wait for a process that hangs; default: 120
