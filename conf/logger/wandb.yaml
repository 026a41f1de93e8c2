# @package logger.wandb
_target_: steadytrain.loggers.WandB
project: steadytrain
entity: null
name: null  # default: the run folder's
group: null
tags: null
mode: null  # online, offline; default: $WANDB_MODE, or online
