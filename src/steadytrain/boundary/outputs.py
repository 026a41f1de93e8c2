"""What a task or a model may return in the place of an `Output` or a tensor: transformers' `ModelOutput`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from steadytrain.contracts import Output
from steadytrain.errors import UsageError


def logits_of(result: Any) -> Any:
    return result if type(result) is Tensor else getattr(result, "logits", result)


def is_from_transformers(model: Any) -> bool:
    """Also true of one that peft has wrapped."""
    return hasattr(model, "save_pretrained") and hasattr(model, "config")


def as_output(result: Any, batch: Any, source: str) -> Output:
    """A `ModelOutput` has a mean loss, which is over the labels that count, or else over the samples."""
    if isinstance(result, Output):
        return result
    if not (isinstance(result, Mapping) and hasattr(result, "to_tuple")):
        raise UsageError(f"{source} must return Output(summed loss, count), not a {type(result).__name__}.")
    if result.get("loss") is None:
        raise UsageError(
            f"{source} returned a {type(result).__name__} without a loss. Pass the model `labels`."
        )
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    count: Any
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        # Such a model shifts the labels itself, so the first is never predicted.
        count = ((labels[..., 1:] if "CausalLM" in type(result).__name__ else labels) != -100).sum()
    else:
        count = next((len(one) for one in result.values() if isinstance(one, Tensor) and one.ndim), 1)
    return Output(result["loss"] * count, count)
