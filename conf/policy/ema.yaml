# @package policy.ema
_target_: steadytrain.policies.EMA
decay: 0.999
warmup: true  # the decay is at most t / (t + 9) at update t
