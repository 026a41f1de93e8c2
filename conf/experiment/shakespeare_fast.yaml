# @package _global_
# The shortest way that we know to a character loss of 1.88.
defaults:
  - override /data: shakespeare
  - override /model: lstm
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 64
  window: 16
  eval_batch_size: 256
model:
  embedding_size: 64
  hidden_size: 128
  layers: 1
  dropout: 0.0
optimizer:
  lr: 0.04
  momentum: 0.8
  iterations: 3
scheduler:
  hold: 0.4
trainer:
  max_epochs: 1
  max_steps: 180
  precision: auto
