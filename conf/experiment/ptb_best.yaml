# @package _global_
# The lowest perplexity that we know within the time of experiment=zaremba_small, where there is bfloat16.
defaults:
  - override /data: ptb
  - override /optimizer: muon
  - override /scheduler: linear
data:
  batch_size: 48
  eval_batch_size: 20
  window: 35
  variable_windows: false
model:
  embedding_size: 320
  layers: 1
  output_dropout: 0.33
  input_dropout: 0.33
  word_dropout: 0.05
  weight_dropout: 0.25
optimizer:
  lr: 0.01
  iterations: 3
  weight_decay: 0.1
scheduler:
  hold: 0.2
trainer:
  max_epochs: 12
  precision: auto
