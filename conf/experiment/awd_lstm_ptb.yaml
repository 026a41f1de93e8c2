# @package _global_
# The published settings of Merity, Keskar and Socher, 2017. It needs a GPU and hundreds of epochs.
defaults:
  - override /data: ptb
  - override /optimizer: ntasgd
data:
  batch_size: 20
  eval_batch_size: 10
  window: 70
model:
  embedding_size: 400
  hidden_size: 1150
  layers: 3
  output_dropout: 0.4
  hidden_dropout: 0.25
  input_dropout: 0.4
  word_dropout: 0.1
  weight_dropout: 0.5
  alpha: 2.0
  beta: 1.0
  unigram_bias: false
optimizer:
  lr: 30.0
  weight_decay: 1.2e-6
  n: 5
trainer:
  max_epochs: 500
  clip_norm: 0.25
