# @package _global_
# English to German. Needs the `text` extra.
defaults:
  - override /data: multi30k
  - override /optimizer: muon
  - override /scheduler: linear
data:
  level: bpe
  vocab_size: 6000
  shared_vocabulary: true
  batch_tokens: 1600
  eval_batch_size: 128
model:
  width: 192
  encoder_layers: 3
  decoder_layers: 3
  heads: 4
  feed_forward: 512
  dropout: 0.15
  shared_embeddings: true
task:
  label_smoothing: 0.1
  scores: [bleu, chrf]
  bleu_tokenize: none
  beam: 4
optimizer:
  lr: 0.005
  weight_decay: 0.05
scheduler:
  warmup_steps: 100
  hold: 0.3
trainer:
  max_epochs: 8
  precision: auto
