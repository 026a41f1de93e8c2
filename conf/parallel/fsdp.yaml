# Shards parameters, optimizer state and averages over the processes of torchrun.
_target_: steadytrain.engine.FullySharded
