# Sharpness-aware minimisation: two passes a step.
_target_: steadytrain.updates.SAM
rho: 0.05  # how far uphill the second gradient is taken
