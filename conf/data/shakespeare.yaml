# @package _global_
defaults: [text, _self_]
data:
  _target_: steadytrain.data.Shakespeare  # downloads, unless data.path is given
  level: ${if_pretrained:pretrained,char}
  window: 64
