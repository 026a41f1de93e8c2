# @package _global_
defaults:
  - override /optimizer: muon
  - override /scheduler: linear
model:
  _target_: steadytrain.models.Tabular
  input_size: null   # by default, read off the data
  output_size: null
  hidden_size: 128
  layers: 3
  members: 8         # of the ensemble. They share the hidden layers.
  embedding_size: 8  # of each number; less, where there are more than 64
  dropout: 0.05
tuned:  # defaults that suit this model, for the other groups
  muon_lr: 0.01
  muon_weight_decay: 0.1
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
