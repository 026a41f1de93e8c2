# optimizer.step(closure), as L-BFGS needs.
_target_: steadytrain.updates.Closure
