# @package logger.mlflow
_target_: steadytrain.loggers.MLflow
tracking_uri: null  # default: $MLFLOW_TRACKING_URI, or SQLite in mlflow.db beside the run's folder
experiment: steadytrain
name: null  # default: the run folder's
