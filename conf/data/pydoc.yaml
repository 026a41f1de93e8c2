# @package _global_
# The language reference that ships with Python.
data:
  _target_: steadytrain.data.Pydoc
  paragraphs: null  # use only the first so many
  level: ${if_pretrained:pretrained,word}
  vocab_size: null  # an upper limit; by default 1,000,000 words or 8,000 BPE tokens
  min_count: 1      # rarer words are unknown
  batch_size: ${if_pretrained:8,20}
  eval_batch_size: null
  window: ${if_pretrained:128,35}
  variable_windows: ${if_model:[AWDLSTM],true,false}
  shuffle: ${if_pretrained:true,${if_model:[Transformer],true,false}}  # only for models that carry no state
trainer:
  default_epochs: ${if_pretrained:1,24}
