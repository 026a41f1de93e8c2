# @package _global_
defaults: [table, _self_]
data:
  _target_: steadytrain.data.table.CoLA  # downloads, unless data.path is given
  columns: [source, acceptable, notation, sentence]
  target: acceptable
  text: sentence
