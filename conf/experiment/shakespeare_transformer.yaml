# @package _global_
# The shortest way that we know for a Transformer to a character loss of 1.88.
defaults:
  - override /data: shakespeare
  - override /model: transformer
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 48
  window: 32
  eval_batch_size: 128
model:
  width: 64
  layers: 2
  heads: 2
  dropout: 0.0
optimizer:
  lr: 0.007
  matrix_scale: 0.5
  momentum: 0.85
  iterations: 4
scheduler:
  warmup_steps: 10
  hold: 0.4
trainer:
  max_epochs: 1
  max_steps: 285
  precision: auto
