# @package _global_
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

# Hydra would write to a run's folder before anything had checked it, so it is given none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir}}
    subdir: .
