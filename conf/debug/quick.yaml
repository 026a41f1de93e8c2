# @package _global_
# A few steps of everything: training, validation, saving and the test. Held-out passes take 2 batches.
trainer:
  debug: quick
  max_epochs: 2
  max_steps: null
  steps_per_epoch: 3
  log_every: 1
  compile: false
