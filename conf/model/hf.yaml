# @package _global_
# A pretrained model, by transformers. Needs the `hf` extra; see docs/pretrained.md.
model:
  _target_: steadytrain.huggingface.pretrained_model
  name: null      # on the Hub, or a folder
  revision: null  # default: the latest. The run records its commit.
  lora: null      # arguments of peft's LoraConfig, such as {r: 8}
  head: null      # an Auto class, such as AutoModelForMaskedLM; default: the one that fits the data
  config: null    # changes to the model's own config, such as {dropout: 0.2}
  dtype: float32
  gradient_checkpointing: false
tuned:  # defaults that suit this model, for the other groups
  adam_lr: ${if_lora:5.0e-4,5.0e-5}
  adam_beta2: 0.99
  adam_clip_norm: 1.0
  sgd_lr: 0.01
  sgd_clip_norm: 1.0
  muon_lr: ${.adam_lr}
  epochs: 3
  pydoc_epochs: 1
  text: {level: pretrained, batch_size: 8, window: 128, shuffle: true}
  pairs: {level: pretrained, batch_size: 16}
  table: {batch_size: 32}
  images: {batch_size: 16}
