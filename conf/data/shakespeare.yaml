# @package _global_
defaults: [text, _self_]
data:
  _target_: steadytrain.data.Shakespeare  # downloads, unless data.path is given
  level: ${oc.select:tuned.text.level,char}
  window: 64
