"""From what a task returns, to sums on the host, to the means that are logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.contracts import Output


def named_sums(output: Output) -> dict[str, Any]:
    sums = {"loss": output.loss, **output.metrics}
    for name, part in output.parts.items():
        sums[f"parts/{name}"] = part
    return sums


def read_sums(values: Sequence[Any], on_host: bool) -> list[float]:
    """The sum of each. On a GPU this is one transfer, and the only point at which the host waits."""
    if on_host:
        return [_host_sum(value) for value in values]
    tensors = [value.detach().sum().float() for value in values if isinstance(value, Tensor)]
    read = iter(torch.stack(tensors).tolist())
    return [next(read) if isinstance(value, Tensor) else float(value) for value in values]


def _host_sum(value: Any) -> float:
    if not isinstance(value, Tensor):
        return float(value)
    # Python adds up a batch's few numbers sooner than torch can be called.
    return (
        value.item() if not (axes := value.ndim) else sum(value.tolist()) if axes == 1 else value.sum().item()
    )


def mean_scalars(prefix: str, sums: Mapping[str, float], counts_tokens: bool) -> dict[str, float]:
    count = sums.get("count", 0.0)
    loss = sums["loss"] / count if count else math.nan
    scalars = {f"{prefix}/loss": loss}
    if counts_tokens:
        scalars[f"{prefix}/ppl"] = math.inf if loss > 709 else math.exp(loss)
        scalars[f"{prefix}/bpc"] = loss / math.log(2)
    for name in sorted(sums.keys() - {"count", "examples", "loss"}):
        scalars[f"{prefix}/{name.replace('parts/', 'loss/', 1)}"] = sums[name] / count if count else math.nan
    return scalars
