# Moves per update.
_target_: steadytrain.optim.Linear
warmup_steps: 0
hold: 0.0  # the share of the steps spent at the peak
final_factor: 0.0
total_steps: null  # default: the length of the run
