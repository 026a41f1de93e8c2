# @package policy.time_limit
_target_: steadytrain.policies.TimeLimit
minutes: ???  # from the start of the job
margin_minutes: 0.0  # left for saving
