# @package _global_
# Jobs in parallel. Each gets cores / n_jobs threads, unless trainer.threads is set.
defaults:
  - override /hydra/launcher: joblib
hydra:
  launcher:
    n_jobs: 2
    batch_size: 1
