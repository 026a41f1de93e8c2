# @package _global_
defaults: [text, _self_]
data:
  _target_: steadytrain.data.PennTreebank  # downloads, unless data.path is given
