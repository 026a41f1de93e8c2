# @package policy.early_stop
_target_: steadytrain.policies.EarlyStop
metric: val/loss
mode: null  # min, max; default: the metric's own direction
patience: 5
min_delta: 0.0
