# @package _global_
data:
  _target_: steadytrain.data.Text
  path: null  # one file (split 90/10), or a folder of train, valid and test files
  files: {train: null, valid: null, test: null}  # where their names do not tell
  text_field: null  # of JSON Lines; default: text
  valid_sets: {}  # further ones: {news: news.txt}
  encoding: utf-8
  level: ${if_pretrained:pretrained,word}  # word, char, bpe
  vocab_size: null  # an upper limit; by default 1,000,000 words or 8,000 BPE tokens
  min_count: 1      # rarer words are unknown
  batch_size: ${if_pretrained:8,20}
  eval_batch_size: null
  window: ${if_pretrained:128,35}
  variable_windows: ${if_model:[AWDLSTM],true,false}
  shuffle: ${if_pretrained:true,${if_model:[Transformer],true,false}}  # only for models that carry no state
