# @package _global_
data:
  _target_: steadytrain.data.Text
  path: null  # one file (split 90/10), or a folder of train, valid and test files
  valid_sets: {}  # further ones: {news: news.txt}
  encoding: utf-8
  level: word  # word, char, bpe
  vocab_size: null  # an upper limit; by default 1,000,000 words or 8,000 BPE tokens
  min_count: 1      # rarer words are unknown
  batch_size: 20
  eval_batch_size: null
  window: 35
  variable_windows: ${if_model:[AWDLSTM],true,false}
  shuffle: ${if_model:[Transformer],true,false}  # only for models that carry no state
