# @package _global_
# The shortest way that we know to a character loss of 1.88.
defaults:
  - override /data: shakespeare
  - override /model: transformer
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 32
  window: 32
  eval_batch_size: 128
model:
  width: 96
  layers: 2
  heads: 4
  dropout: 0.0
optimizer:
  lr: 0.012
scheduler:
  hold: 0.4
trainer:
  max_epochs: 1
  max_steps: 300
  precision: auto
