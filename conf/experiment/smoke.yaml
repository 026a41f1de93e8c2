# @package _global_
defaults:
  - override /optimizer: ntasgd
data:
  paragraphs: 400
  batch_size: 8
  window: 12
  eval_batch_size: 32
model:
  embedding_size: 16
  hidden_size: 24
trainer:
  max_epochs: 3
  steps_per_epoch: 20
  log_every: 1
