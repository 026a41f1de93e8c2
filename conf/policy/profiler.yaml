# @package policy.profiler
_target_: steadytrain.policies.Profiler
print: false  # print the timing profile after each epoch
trace_from: null  # the first step of a torch.profiler trace
trace_steps: 5
