# @package _global_
model:
  _target_: steadytrain.models.MLP
  input_size: null   # by default, read off the data
  output_size: null
  hidden_size: 64
  layers: 2
  dropout: 0.0
tuned:  # defaults that suit this model, for the other groups
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
  find_unused_parameters: false
