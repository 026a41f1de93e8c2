# @package _global_
# LSTMs want a large rate held in by tight clipping, which would wreck other models.
optimizer:
  _target_: steadytrain.optim.SGD
  lr: ${if_pretrained:0.01,${if_model:[AWDLSTM,LSTM],20.0,0.3}}
  momentum: 0.0
  weight_decay: 0.0
trainer:
  clip_norm: ${if_model:[AWDLSTM,LSTM],0.25,1.0}
