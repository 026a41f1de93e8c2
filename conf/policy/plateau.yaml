# @package policy.plateau
_target_: steadytrain.policies.Plateau
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
initial: null  # default: the target's configured value
multiplier: 0.5
patience: 2
rtol: 0.0
atol: 0.0
metric: train/loss
mode: null  # min, max; default: the metric's own direction
