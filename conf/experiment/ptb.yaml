# @package _global_
# An AWD-LSTM with NT-ASGD that takes no longer than experiment=zaremba_small.
defaults:
  - override /data: ptb
  - override /optimizer: ntasgd
data:
  batch_size: 20
  eval_batch_size: 20
  window: 35
model:
  embedding_size: 256
  layers: 1
  output_dropout: 0.25
  input_dropout: 0.25
  word_dropout: 0.05
  weight_dropout: 0.2
# So short a run needs a quick trigger: validate twice a pass, and average from the first rise.
optimizer:
  lr: 30.0
  rule: window
  n: 1
trainer:
  steps_per_epoch: 690
  max_epochs: 27
  precision: auto
