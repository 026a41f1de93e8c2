# Each of `optimizers` on the task's method NAME_loss, then `optimizer` on the task's `step`.
_target_: steadytrain.updates.Alternating
every: {}  # {main: 5} updates `optimizer` in steps 1, 6, 11 and so on
