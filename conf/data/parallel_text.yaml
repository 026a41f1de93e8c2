# @package _global_
defaults:
  - override /task: translation
  - override /model: seq2seq
data:
  _target_: steadytrain.data.ParallelText
  path: null   # a folder with train.src, train.tgt, valid.src, valid.tgt, and perhaps test files; or a file of pairs
  files: {train: null, valid: null, test: null}  # where their names do not tell
  source: src  # the files' endings
  target: tgt
  valid_sets: {}  # further ones: {news: [news.src, news.tgt]}
  encoding: utf-8
  level: ${oc.select:tuned.pairs.level,word}
  source_prefix: null  # for a pretrained model, such as "translate English to German: "
  vocab_size: null
  min_count: 1
  shared_vocabulary: false
  batch_size: ${oc.select:tuned.pairs.batch_size,64}  # sentences
  batch_tokens: null  # or a budget of tokens, padding included
  eval_batch_size: null
  max_length: 1024    # longer training pairs are dropped
