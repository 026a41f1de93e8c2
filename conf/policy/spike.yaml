# @package policy.spike
_target_: steadytrain.policies.Spike
action: record  # record, stop, skip, rollback

# When it fires, besides on a non-finite loss or gradient
warmup: 30
window: 10
factor: 25   # a loss this many times the window's mean
outlier: 8   # or this many ordinary deviations above it; null turns the rule off

# What it keeps
capacity: 10  # states in the ring
every: 100    # steps between them
after: 10     # steps recorded from the alarm on
max_incidents: 5
max_megabytes: 1024  # for the ring, and for each incident

# For skip and rollback
max_skips: 50  # in a row
lookback: 3    # a rollback also skips this many steps before the alarm
lr_factor: 1.0  # and multiplies the learning rate by this
max_rollbacks: 20
