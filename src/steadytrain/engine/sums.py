"""From what a task returns, to sums on the host, over a step's batches and all processes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.contracts import Batch, Output
from steadytrain.engine.parallel import Parallel
from steadytrain.errors import UsageError

OBJECTIVE = "objective/"  # its key among the sums; the slash keeps it apart from a task's metrics


def named_sums(output: Output) -> dict[str, Any]:
    sums = {"loss": output.loss, **output.metrics}
    for name, part in output.parts.items():
        sums[f"parts/{name}"] = part
    return sums


def add_up(
    batches: Sequence[Batch],
    outputs: Sequence[Output],
    gradients: Sequence[list[Tensor]],
    parallel: Parallel,
    with_objective: bool,
) -> tuple[dict[str, float], list[float]]:
    """A step's sums, and the norm of each list of gradients, over all processes."""
    if not any(gradients):
        raise UsageError("No parameter got a gradient: the loss does not depend on the model.")
    sums, on_host, processes = (
        {"count": 0.0, "examples": 0.0},
        parallel.device.type == "cpu",
        parallel.processes,
    )
    names: list[str] = []
    tensors: list[Any] = []
    for batch, output in zip(batches, outputs, strict=True):
        named = named_sums(output)
        if with_objective:
            named[OBJECTIVE] = output.loss if output.objective is None else output.objective
        names += named
        # Every process must report the same names.
        tensors += [0.0] * len(named) if batch.filler else named.values()
        if not batch.filler:
            sums["count"] += output.count
            sums["examples"] += len(batch.samples)
    values = read_sums([*tensors, *[_norm(grads, on_host) for grads in gradients]], on_host)
    for name, value in zip(names, values, strict=False):
        sums[name] = sums.get(name, 0.0) + value
    norms = values[len(names) :]
    if processes.count == 1:
        return sums, norms
    counted = parallel.shards_gradients or processes.is_main
    totals = processes.sum([*sums.values(), *(norm * norm if counted else 0.0 for norm in norms)])
    return dict(zip(sums, totals, strict=False)), list(map(math.sqrt, totals[len(sums) :]))


def _norm(grads: list[Tensor], on_host: bool) -> Any:
    if not grads:
        return 0.0
    norms = torch._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
    return (
        math.hypot(*map(Tensor.item, norms))
        if on_host
        else torch.linalg.vector_norm(torch.stack(list(norms)))
    )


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
