# @package _global_
defaults:
  - override /task: classification
  - override /model: mlp
data:
  _target_: steadytrain.data.Datasets
  train: null  # {_target_: my_project.Houses, split: train}
  valid: null
  test: null
  valid_sets: {}  # further ones, by name
  batch_size: 32
  eval_batch_size: null
  shuffle: true
  drop_last: false
  num_workers: 0
  collate: null  # a function's dotted path
  valid_fraction: null  # of train, where there is no validation set
  folds: null           # or cross-validation: so many folds,
  fold: null            # of which this one is held out; the first is 0
  split_seed: null      # default: 0, whatever `seed` is
  sampler: null         # balanced, weighted
