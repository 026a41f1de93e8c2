# @package _global_
data:
  _target_: steadytrain.data.Text
  path: null  # one file (split 90/10), or a folder of train, valid and test files
  files: {train: null, valid: null, test: null}  # where their names do not tell
  text_field: null  # of JSON Lines; default: text
  valid_sets: {}  # further ones: {news: news.txt}
  encoding: utf-8
  level: ${oc.select:tuned.text.level,word}  # word, char, bpe
  vocab_size: null  # an upper limit; by default 1,000,000 words or 8,000 BPE tokens
  min_count: 1      # rarer words are unknown
  batch_size: ${oc.select:tuned.text.batch_size,20}
  eval_batch_size: null
  window: ${oc.select:tuned.text.window,35}
  variable_windows: ${oc.select:tuned.text.variable_windows,false}
  shuffle: ${oc.select:tuned.text.shuffle,false}  # only for models that carry no state
