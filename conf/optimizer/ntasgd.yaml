# @package _global_
defaults: [sgd, _self_]
optimizer:
  _target_: steadytrain.optim.NTASGD
  weight_decay: 1.2e-6
  n: 2  # the paper's 5 suits runs of hundreds of epochs
  rule: reference  # reference, window
trainer:
  clip_norm: ${oc.select:tuned.sgd_clip_norm,1.0}
