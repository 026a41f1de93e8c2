# @package policy.switch
_target_: steadytrain.policies.Switch
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
initial: null  # default: the target's configured value
by: epoch  # epoch, step
epoch_to_value: null  # {3: 0.5, 6: 0.1}
