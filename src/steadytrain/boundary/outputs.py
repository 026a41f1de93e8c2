"""Recognises the models of transformers, and the `ModelOutput` that they return in place of a tensor."""

from typing import Any

from torch import Tensor


def logits_of(result: Any) -> Any:
    """Returns the `logits` of a model's result if it has that attribute, or else the result itself."""
    return result if type(result) is Tensor else getattr(result, "logits", result)


def is_from_transformers(model: Any) -> bool:
    """Returns whether a model comes from transformers, even if peft has wrapped it."""
    return hasattr(model, "save_pretrained") and hasattr(model, "config")
