# @package _global_
# Successive halving of the grid on the command line. docs/sweeps.md says when early scores mislead.
defaults:
  - override /hydra/sweeper: halving
hydra:
  sweeper:
    keep: 1/3          # the share of the settings that goes on after each round
    first_steps: null  # of the first round; default: such that the last choice comes at `keep` of the run
