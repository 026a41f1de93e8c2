# @package policy.early_stop
_target_: steadytrain.policies.EarlyStop
metric: val/loss
mode: min
patience: 5
min_delta: 0.0
