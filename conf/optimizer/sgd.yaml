# @package _global_
# torch's own, unless the model's file has `tuned` values.
optimizer:
  _target_: steadytrain.optim.SGD
  lr: ${oc.select:tuned.sgd_lr,0.3}
  momentum: 0.0
  weight_decay: 0.0
trainer:
  clip_norm: ${oc.select:tuned.sgd_clip_norm,null}
