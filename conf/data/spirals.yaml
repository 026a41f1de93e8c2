# @package _global_
defaults:
  - dataset
  - _self_
data:
  train: {_target_: steadytrain.data.Spirals, size: 3200, seed: 0}
  valid: {_target_: steadytrain.data.Spirals, size: 960, seed: 1}
  test: {_target_: steadytrain.data.Spirals, size: 960, seed: 2}
