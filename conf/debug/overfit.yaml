# @package _global_
# The first batch again and again: train/loss should fall near its floor. Held-out passes take 2 batches.
trainer:
  debug: overfit
  max_epochs: 10
  max_steps: null
  steps_per_epoch: 30
  accumulate: 1
  log_every: 10
  compile: false
