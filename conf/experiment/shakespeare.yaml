# @package _global_
# A low character loss within the time of nanoGPT's CPU recipe, on processors without bfloat16 too.
defaults:
  - override /data: shakespeare
  - override /model: lstm
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 64
  window: 32
  eval_batch_size: 64
model:
  embedding_size: 64
  hidden_size: 256
  layers: 1
  dropout: 0.05
optimizer:
  lr: 0.015
  momentum: 0.8
  weight_decay: 0.1
scheduler:
  hold: 0.2
trainer:
  max_epochs: 2
  precision: auto
