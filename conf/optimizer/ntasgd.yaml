# @package _global_
defaults: [sgd, _self_]
optimizer:
  _target_: steadytrain.optim.NTASGD
  weight_decay: 1.2e-6
  n: 5
  rule: reference  # reference, window
