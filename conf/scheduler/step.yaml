# Moves per epoch.
_target_: steadytrain.optim.Step
warmup_steps: 0
step_size: 10
gamma: 0.1
first_epoch: null  # of the first cut; default: step_size
