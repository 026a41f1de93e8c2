# @package _global_
# Needs the `images` extra.
defaults:
  - override /task: classification
  - override /model: cnn
data:
  _target_: steadytrain.data.images.ImageFolder
  path: null  # one subfolder for each class, perhaps under train/, valid/ and test/
  size: null  # of the square that the model sees; default: a pretrained model's own, or the images', up to 64
  fit: stretch  # the whole picture into the square; or crop, for its middle
  augment: [shift]  # shift, crop, flip; true for crop and flip, false for none
  batch_size: ${oc.select:tuned.images.batch_size,null}  # default: a 64th of the training images, from 16 to 128
  eval_batch_size: null
  num_workers: 0
  valid_fraction: null  # of train, where there is no validation set; default: 0.2
  folds: null           # or cross-validation: so many folds,
  fold: null            # of which this one is held out; the first is 0
  split_seed: null      # default: 0, whatever `seed` is
  group: null           # a pattern on the file's name: rows with the same value stay together
  time: null            # such a pattern: the latest rows are held out
  allow_overlap: false  # true scores rows that were trained on, where that would be refused
  sampler: null         # balanced, weighted
trainer:
  default_epochs: ${oc.select:tuned.epochs,auto}
