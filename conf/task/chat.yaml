_target_: steadytrain.tasks.Chat
shortcuts: true  # packs a batch and skips needless logits, where a check shows that the model gives the same result
