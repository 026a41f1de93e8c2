# @package policy.time_limit
_target_: steadytrain.policies.TimeLimit
minutes: ???  # from the start of the process
margin_minutes: 0.0  # left for saving
