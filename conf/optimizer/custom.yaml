# @package _global_
# Any optimizer: give its class here, and add its arguments, as in +optimizer.momentum=0.9.
optimizer:
  _target_: null
  lr: null  # default: the class's own
trainer:
  clip_norm: null
