# Moves per update. optimizer.lr is the peak, reached at the end of warm-up.
_target_: steadytrain.optim.Noam
warmup_steps: 400
