# @package policy.layers
_target_: steadytrain.policies.Layers
match: "*"  # a pattern on parameter names, such as blocks.0.*, or a list of them
