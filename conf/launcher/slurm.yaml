# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  launcher:
    timeout_min: 240
    signal_delay_s: 120   # time to save before the limit
    max_num_timeout: 100  # requeues
    cpus_per_task: 4
    partition: null
    gres: null  # gpu:1
