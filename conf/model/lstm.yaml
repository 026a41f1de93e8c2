# @package _global_
model:
  _target_: steadytrain.models.LSTM
  embedding_size: 200
  hidden_size: 200
  layers: 2
  dropout: 0.2
  tied: false
  init_range: null  # if given, every weight starts uniform in +-this
  unigram_bias: true  # start the output bias at the log frequencies of the tokens
  adaptive_cutoffs: null  # such as [2000, 4500]: a faster output layer for a large vocabulary
tuned:  # defaults that suit this model, for the other groups
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_lr: 20.0  # a large rate, held in by tight clipping
  sgd_clip_norm: 0.25
  find_unused_parameters: false
