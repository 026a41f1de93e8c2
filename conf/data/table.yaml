# @package _global_
# docs/tables.md has the rules by which a file is read. Needs the `table` extra.
defaults:
  - override /task: classification
  - override /model: tabular
data:
  _target_: steadytrain.data.table.Table
  path: null    # a file of CSV, TSV, Parquet or JSON Lines, or a workbook; or a folder of train, valid and test files
  files: {train: null, valid: null, test: null}  # in that folder, where their names do not tell
  sheet: null   # of a workbook; default: the only one that has the target
  target: null  # a column; or a list, of numbers or of labels that are 0 or 1
  target_kind: ${if_regression:number,class}
  features: null  # default: all the other columns
  ignore: null
  text: null      # one or two columns, for model=hf
  max_length: null  # of a text, in tokens; default: the model's, up to 512
  weights: null   # a column, for sampler=weighted
  columns: null   # names, for a file without a header
  categorical: null  # columns that are categories, each as it is written, whatever they look like
  numeric: null      # columns that are numbers, though they look like identifiers or codes
  ignore_case: null  # columns in which Yes and YES are one category, however common both are
  missing: null      # further spellings of a missing value
  decimal: null      # point, comma; default: as the cells show
  date_format: null  # as for strptime; default: as the cells show
  encoding: utf-8
  batch_size: ${oc.select:tuned.table.batch_size,null}  # default: a 32nd of the training rows, from 16 to 256
  eval_batch_size: null
  valid_fraction: null  # of train, where there is no validation set; default: 0.2
  folds: null           # or cross-validation: so many folds,
  fold: null            # of which this one is held out; the first is 0
  split_seed: null      # default: 0, whatever `seed` is
  group: null           # a column: rows with the same value stay together
  time: null            # a column: the latest rows are held out
  allow_overlap: false  # true scores rows that were trained on, where that would be refused
  sampler: null         # balanced, weighted
trainer:
  default_epochs: ${oc.select:tuned.epochs,auto}
