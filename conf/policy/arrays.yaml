# @package policy.arrays
_target_: steadytrain.policies.Arrays
every_epochs: 1
