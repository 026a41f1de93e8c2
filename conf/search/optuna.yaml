# @package _global_
# Give ranges on the command line: 'optimizer.lr=tag(log,interval(1e-4,1e-1))'
defaults:
  - override /hydra/sweeper: optuna
hydra:
  sweeper:
    n_trials: 20
    n_jobs: 1
    direction: ${best_mode:}imize
    max_failure_rate: 1.0
    study_name: study
    storage: sqlite:///${hydra.sweep.dir}/optuna.db
