# @package _global_
# The language reference that ships with Python.
data:
  _target_: steadytrain.data.Pydoc
  paragraphs: null  # use only the first so many
  level: ${oc.select:tuned.text.level,word}
  vocab_size: null  # an upper limit; by default 1,000,000 words or 8,000 BPE tokens
  min_count: 1      # rarer words are unknown
  batch_size: ${oc.select:tuned.text.batch_size,20}
  eval_batch_size: null
  window: ${oc.select:tuned.text.window,35}
  variable_windows: ${oc.select:tuned.text.variable_windows,false}
  shuffle: ${oc.select:tuned.text.shuffle,false}  # only for models that carry no state
trainer:
  default_epochs: ${oc.select:tuned.pydoc_epochs,24}
