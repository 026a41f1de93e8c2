# @package _global_
defaults:
  - parallel_text
  - _self_
data:
  _target_: steadytrain.data.Multi30k  # downloads, unless data.path is given
  source: en
  target: de
