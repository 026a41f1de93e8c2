# @package _global_
defaults:
  - override /task: translation
  - override /model: seq2seq
  - override /optimizer: muon
  - override /scheduler: linear
data:
  _target_: steadytrain.data.Dates
  train_size: 10000
  held_out_size: 1000
  level: ${oc.select:tuned.pairs.level,char}
  vocab_size: null
  min_count: 1
  shared_vocabulary: false
  batch_size: 64      # sentences
  batch_tokens: null  # or a budget of tokens, padding included
  eval_batch_size: null
  max_length: 1024    # longer training pairs are dropped
task:
  scores: [exact_match]
  label_smoothing: 0.1
trainer:
  default_epochs: 5
