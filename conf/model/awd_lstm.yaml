# @package _global_
# Sized for a CPU. experiment=awd_lstm_ptb has the published settings.
model:
  _target_: steadytrain.models.AWDLSTM
  embedding_size: 96
  hidden_size: 128
  layers: 2
  output_dropout: 0.1
  hidden_dropout: 0.1
  input_dropout: 0.1
  word_dropout: 0.02
  weight_dropout: 0.1
  alpha: 2.0  # activation regularisation
  beta: 1.0   # temporal regularisation
  tied: true
  unigram_bias: true  # start the output bias at the log frequencies of the tokens
  adaptive_cutoffs: null  # such as [2000, 4500]: a faster output layer for a large vocabulary
tuned:  # defaults that suit this model, for the other groups
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_lr: 20.0  # a large rate, held in by tight clipping
  sgd_clip_norm: 0.25
  find_unused_parameters: false
  text: {variable_windows: true}
