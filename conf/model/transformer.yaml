# @package _global_
model:
  _target_: steadytrain.models.Transformer
  width: 128
  layers: 2
  heads: 4
  feed_forward: null  # default: 4 x width
  dropout: 0.1
  tied: false
  unigram_bias: true  # start the output bias at the log frequencies of the tokens
  adaptive_cutoffs: null  # such as [2000, 4500]: a faster output layer for a large vocabulary
tuned:  # defaults that suit this model, for the other groups
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
  find_unused_parameters: false
  text: {shuffle: true}
