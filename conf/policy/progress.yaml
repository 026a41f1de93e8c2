# @package policy.progress
_target_: steadytrain.policies.Progress
every_epochs: 1
plain_seconds: 30  # between progress lines, where there is no terminal
