# @package policy.exponential
_target_: steadytrain.policies.Exponential
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
initial: null  # default: the target's configured value
by: epoch  # epoch, step
multiplier: 0.9
step_length: 1
floordiv: true  # false changes the value continuously
min_value: null
max_value: null
