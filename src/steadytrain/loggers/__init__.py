"""Writes logged values to metrics.jsonl and media.jsonl, and mirrors those in TensorBoard, MLflow and W&B."""

from steadytrain.loggers.mlflow import MLflow
from steadytrain.loggers.wandb import WandB

__all__ = ["MLflow", "WandB"]
