# @package policy.memory
_target_: steadytrain.policies.Memory
plot_seconds: 60
growth_checks: 5  # warn after growth in this many epochs (or spans of 1,000 steps) in a row
growth_megabytes: 100  # that comes to this much in all
