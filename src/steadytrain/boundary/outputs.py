"""What a model may return in the place of a tensor: transformers' `ModelOutput`."""

from typing import Any

from torch import Tensor


def logits_of(result: Any) -> Any:
    return result if type(result) is Tensor else getattr(result, "logits", result)


def is_from_transformers(model: Any) -> bool:
    """Also true of one that peft has wrapped."""
    return hasattr(model, "save_pretrained") and hasattr(model, "config")
