# @package policy.schedule
_target_: steadytrain.policies.Schedule
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
initial: null  # default: the target's configured value
by: epoch  # epoch, step
epoch2value_multiplier: null  # {2: 0.1, 5: 0.5}
multiplier: null  # or one multiplier at each of these epochs
epochs: null
