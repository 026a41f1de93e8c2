# @package policy.constant
_target_: steadytrain.policies.Constant
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
initial: null  # default: the target's configured value
