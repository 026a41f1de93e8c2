_target_: steadytrain.tasks.Regression
loss: null  # {_target_: torch.nn.L1Loss}, or a function's dotted path
input_key: null  # of a dict batch; by default the model gets every field but the target
target_key: target
