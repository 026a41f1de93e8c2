# @package _global_
defaults: [sgd, _self_]
optimizer:
  _target_: steadytrain.optim.ASGD
  start_step: 0  # iterates after this many updates are averaged
trainer:
  clip_norm: ${oc.select:tuned.sgd_clip_norm,1.0}
