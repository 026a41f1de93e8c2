# @package _global_
optimizer:
  _target_: steadytrain.optim.Muon
  lr: ${oc.select:tuned.muon_lr,0.005}
  matrix_scale: 0.2  # a matrix update's RMS is about lr times this
  momentum: 0.9
  iterations: 5
  betas: [0.9, 0.99]  # AdamW's, for the other parameters
  weight_decay: ${oc.select:tuned.muon_weight_decay,0.0}
trainer:
  clip_norm: 1.0
