# Moves only during warm-up.
_target_: steadytrain.optim.Constant
warmup_steps: 0
