# @package _global_
optimizer:
  _target_: torch.optim.AdamW
  lr: ${if_pretrained:${if_lora:5.0e-4,5.0e-5},${if_model:[Seq2Seq],0.001,0.003}}
  betas: [0.9, 0.99]
  eps: 1.0e-8
  weight_decay: 0.01
  fused: true
trainer:
  clip_norm: 1.0
