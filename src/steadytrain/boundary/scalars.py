"""Converts the losses, counts and metrics that users' code returns to floats on the host."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadytrain.contracts import Output
from steadytrain.errors import UsageError

_RESERVED = ("loss", "count", "examples")


def as_scalar(value: Any, name: str) -> float:
    """Returns a single number of any type as a float, and refuses anything else. The error uses `name`."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if len(flat := value.reshape(-1)) == 1:
            return as_scalar(flat.item(), name)
        found = f"of shape {tuple(value.shape)}"
    elif isinstance(value, Real) or hasattr(value, "__float__"):
        return float(value)
    else:
        found = f"a {type(value).__name__}"
    raise UsageError(f"{name} must be one number, not {found}. Give each number a name of its own.")


def check_output(output: Output, samples: int) -> None:
    """Refuses metrics that have a reserved name or cannot be added up, such as a value for each class."""
    for name, value in output.metrics.items():
        if name in _RESERVED:
            raise UsageError(f"Output.metrics['{name}']: that name is taken. Choose another.")
        if not (isinstance(value, Tensor) and _is_summable(value, output, samples)):
            as_scalar(value, f"Output.metrics['{name}'], unless it is a tensor of one for each sample,")
    if unknown := output.metric_counts.keys() - {*output.metrics, *(f"parts/{key}" for key in output.parts)}:
        raise UsageError(f"Output.metric_counts has '{min(unknown)}', which is not in Output.metrics.")


def _is_summable(value: Tensor, output: Output, samples: int) -> bool:
    counts = (host_sum(count) for count in (output.count, *output.metric_counts.values()))
    return (
        value.dtype == torch.bool
        or samples in value.shape
        or value.shape == output.loss.shape
        or (value.ndim == 1 and len(value) % max(1, samples) == 0)  # each sample's tokens, in a row
        or value.numel() in (1, *counts)
    )


def read_sums(values: Sequence[Any], on_host: bool) -> list[float]:
    """Returns the sum of each value. On a GPU this is one transfer, and the only point at which the host waits."""
    if on_host:
        return list(map(host_sum, values))
    tensors = [
        _wide(value.detach()).sum() for value in values if isinstance(value, Tensor) and not value.is_cpu
    ]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    return [
        next(read) if isinstance(value, Tensor) and not value.is_cpu else host_sum(value) for value in values
    ]


def host_sum(value: Any) -> float:
    """Returns the sum of a tensor, or a number itself, as a float. For a tensor on a GPU, the host waits."""
    if type(value) is int or not isinstance(value, Tensor):  # the first test is only a fast path
        return float(value)
    # For a batch's few numbers, Python's sum is faster than a call to torch.
    if (axes := value.ndim) == 1:
        return float(sum(value.tolist()))
    return float(_wide(value).sum().item() if axes else value.item())


def _wide(tensor: Tensor) -> Tensor:
    """Widens a 16-bit tensor to float32, since 16 bits cannot hold a sum."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
