# @package _global_
# The small model of Zaremba, Sutskever and Vinyals, 2014. They sum the loss over the window of 20,
# so their lr 1 and clip 5 are lr 20 and clip 0.25 on a mean per token.
defaults:
  - override /data: ptb
  - override /model: lstm
  - override /optimizer: sgd
  - override /scheduler: step
data:
  batch_size: 20
  window: 20
model:
  embedding_size: 200
  hidden_size: 200
  layers: 2
  dropout: 0.0
  tied: false
  init_range: 0.1
  unigram_bias: false
optimizer:
  lr: 20.0
scheduler:
  first_epoch: 5
  step_size: 1
  gamma: 0.5
trainer:
  max_epochs: 13
  clip_norm: 0.25
