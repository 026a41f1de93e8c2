# @package _global_
# The lowest character loss that we know within 15 minutes on two cores with bfloat16.
defaults:
  - override /data: shakespeare
  - override /model: lstm
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 48
  window: 64
  eval_batch_size: 64
model:
  embedding_size: 64
  hidden_size: 512
  layers: 1
  dropout: 0.25
optimizer:
  lr: 0.012
  momentum: 0.8
  iterations: 4
  weight_decay: 0.15
scheduler:
  hold: 0.2
trainer:
  max_epochs: 11
  precision: auto
