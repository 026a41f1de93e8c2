# Gradients of the task's loss, then a step of every optimizer.
_target_: steadytrain.contracts.Update
