# @package _global_
model:
  _target_: steadytrain.models.CNN
  output_size: null  # by default, read off the data
  input_channels: 3
  width: 16  # of the first stage; each further one doubles it, and halves the image
  stages: 4
  dropout: 0.1
tuned:  # the optimizers' files read these
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
