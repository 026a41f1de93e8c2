# @package _global_
model:
  _target_: steadytrain.models.Seq2Seq
  width: 128
  encoder_layers: 2
  decoder_layers: 2
  heads: 4
  feed_forward: 256
  dropout: 0.1
  shared_embeddings: false  # between source and target; needs data.shared_vocabulary
  tied: true                # the target embedding is also the output layer
tuned:  # defaults that suit this model, for the other groups
  adam_lr: 0.001
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_clip_norm: 1.0
  find_unused_parameters: false
