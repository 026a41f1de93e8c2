"""Pretrained models. Nothing outside this folder imports transformers or peft."""

from steadytrain.huggingface.models import pretrained_model

__all__ = ["pretrained_model"]
