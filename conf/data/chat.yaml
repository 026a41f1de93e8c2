# @package _global_
# Conversations, for a pretrained model. Needs the `hf` extra; see docs/chat.md.
defaults:
  - override /task: chat
  - override /model: hf
  - override /scheduler: linear
data:
  _target_: steadytrain.data.chat.Conversations
  path: null  # a file of JSON, JSON Lines or Parquet; or a folder of train, valid and test files
  files: {train: null, valid: null, test: null}  # where their names do not tell
  valid_sets: {}       # further ones: {maths: maths.jsonl}
  train_on: answers    # the tokens that count: answers, last_answer, all
  max_length: null     # in tokens; default: 2,048, or what the model can read
  max_left_out: 0.1    # the share of answers that may be too long or empty
  chat_template: null  # a Jinja file, or plain; default: the model's own, or plain if it has none
  system: null         # a system prompt for conversations that have none
  batch_size: 8        # conversations
  eval_batch_size: null
  valid_fraction: null  # where there is no validation file; default: 0.1
  folds: null           # or cross-validation: so many folds,
  fold: null            # of which this one is held out; the first is 0
  split_seed: null      # default: 0, whatever `seed` is
  group: null           # a field whose equal values stay together; default: the first prompt; false: all prompts
  time: null            # a field: the latest conversations are held out
  allow_overlap: false  # true scores conversations that were trained on, where that would be refused
