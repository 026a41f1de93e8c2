# Moves on the validation metric.
_target_: steadytrain.optim.Plateau
warmup_steps: 0
metric: val/loss
mode: null  # min, max; default: the metric's own direction
factor: 0.25
patience: 1
rtol: 1.0e-4
min_factor: 0.0
