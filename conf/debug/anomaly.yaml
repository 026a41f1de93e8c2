# @package _global_
# Autograd's anomaly mode: the first NaN in a backward pass names the forward line that caused it. Slow.
trainer:
  debug: anomaly
  compile: false
