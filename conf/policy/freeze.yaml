# @package policy.freeze
_target_: steadytrain.policies.Freeze
match: ???  # a pattern on parameter names, such as backbone.*, or a list of them
until_epoch: null  # the first epoch in which they train; null for never
