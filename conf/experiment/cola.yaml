# @package _global_
# DistilBERT on GLUE's CoLA. Needs the `hf` and `table` extras.
defaults:
  - override /data: cola
  - override /model: hf
  - override /scheduler: linear
data:
  eval_batch_size: 128
model:
  name: distilbert/distilbert-base-uncased
optimizer:
  lr: 5.0e-5
scheduler:
  warmup_steps: 50
trainer:
  max_epochs: 3
  precision: auto
checkpoint:
  metric: val/mcc
