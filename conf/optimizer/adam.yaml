# @package _global_
# torch's own, unless the model's file has `tuned` values.
optimizer:
  _target_: torch.optim.Adam
  lr: ${oc.select:tuned.adam_lr,0.003}
  betas: [0.9, "${oc.select:tuned.adam_beta2,0.999}"]
  eps: 1.0e-8
  weight_decay: 0.0
  fused: true
trainer:
  clip_norm: ${oc.select:tuned.adam_clip_norm,null}
