# @package _global_
defaults:
  - override /optimizer: muon
  - override /scheduler: linear
model:
  _target_: steadytrain.models.CNN
  output_size: null  # by default, read off the data
  input_channels: 3
  width: 32     # of the first stage; each further one doubles it, and halves the image
  stages: null  # default: as many as leave about 4 pixels a side, from 2 to 5
  dropout: 0.1
  channels_last: true  # the memory layout in which convolutions are fastest
tuned:  # defaults that suit this model, for the other groups
  muon_lr: 0.01
  muon_weight_decay: 0.1
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
