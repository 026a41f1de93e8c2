# @package _global_
# As launcher=slurm, on this machine: for trying a sweep out. All jobs start at once.
defaults:
  - override /hydra/launcher: submitit_local
hydra:
  launcher:
    timeout_min: 240
