# Later entries win. `model` and `data` come after the groups for which they choose a fitting option.
# In any file, ${oc.select:tuned.NAME,VALUE} is VALUE, unless the model's file has NAME under `tuned`.
defaults:
  - _self_
  - hydra_settings
  - task: language
  - optimizer: adamw
  - scheduler: constant
  - model: awd_lstm
  - update: plain
  - policy: [progress, profiler, memory, spike]
  - logger: tensorboard
  - parallel: auto
  - data: pydoc
  - launcher: null
  - search: null
  - experiment: null
  - debug: null

seed: 0
run_dir: null    # default: a new folder under outputs/
resume: null     # a run to continue from its saved config
init_from: null  # RUN, RUN@STEP or a weights file, to start this run from
init_skip: null  # patterns on the names that it is not to load, such as a new head's
branch: null     # RUN@STEP, whose past this new run takes over
until: null      # a step at which to save and pause
saved_code: false  # resume or branch with the code that the run kept
replay: null     # an incident to rerun and diagnose
trust: false     # lets a saved config name any code

trainer:
  _target_: steadytrain.engine.Trainer
  # The run ends at whichever limit comes first; null for none. Epochs may be auto, to suit the size of a table or of images.
  max_epochs: ${if_max_steps:null,${.default_epochs}}
  max_steps: null
  default_epochs: ${oc.select:tuned.epochs,10}  # the data's file may set another
  steps_per_epoch: null  # default: an epoch is a pass over the data
  log_every: 50
  log_samples: 3         # texts that a language, translation or chat model writes after each epoch
  accumulate: 1          # batches per step
  clip_norm: null        # the optimizer's file may set one
  device: auto           # auto, cpu, cuda, cuda:N, mps
  precision: fp32        # fp32, bf16, fp16; auto is bf16 where the hardware has it
  compile: false
  threads: null          # default: torch's choice
  deterministic: auto    # deterministic kernels where torch has them; true refuses the others; false
  tf32: null             # true, false; default: torch's, on for convolutions and recurrent layers only
  validate: true
  validate_every: null      # also every so many steps, as val/loss_step and so on
  validation_batches: null  # a limit on those validations; without validate_every, on the epoch's
  debug: null            # conf/debug/ sets it
  test: true             # test the best weights at the end

checkpoint:
  _target_: steadytrain.runs.Checkpoints
  every_steps: null
  every_minutes: 10
  every_epochs: 1
  keep_last: 2
  keep_best: 1
  keep_spaced: 4          # at most so many more, spread over the run, for reruns to start from
  spaced_megabytes: 1024  # the most that those may take together
  metric: val/loss
  mode: null  # min, max; default: the metric's own direction

param_groups: {}  # see docs/methods.md
optimizers: {}    # beside `optimizer`; see docs/methods.md
metrics: {}       # see docs/evaluation.md
