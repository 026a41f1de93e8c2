"""Where values are written: metrics.jsonl and media.jsonl, which are the record, TensorBoard, and trackers."""

from steadytrain.loggers.mlflow import MLflow
from steadytrain.loggers.wandb import WandB

__all__ = ["MLflow", "WandB"]
