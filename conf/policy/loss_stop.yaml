# @package policy.loss_stop
_target_: steadytrain.policies.LossStop
max_ratio: 3.0
