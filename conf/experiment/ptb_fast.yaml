# @package _global_
# The shortest way that we know to a validation perplexity of 218.
defaults:
  - override /data: ptb
  - override /model: lstm
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 64
  window: 12
  eval_batch_size: 64
model:
  embedding_size: 128
  hidden_size: 128
  layers: 1
  dropout: 0.0
  tied: true
optimizer:
  lr: 0.02
  momentum: 0.8
scheduler:
  hold: 0.4
trainer:
  max_epochs: 1
  max_steps: 330
  precision: auto
  test: false
