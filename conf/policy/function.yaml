# @package policy.function
_target_: steadytrain.policies.Function
target: optimizer.lr  # or optimizer.*, model.*, task.*; null only logs the value
by: epoch  # epoch, step
function: ???  # a dotted path; called as function(epoch, *args, **kwargs)
args: null
kwargs: null
