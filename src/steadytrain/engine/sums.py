"""From what a task returns, to sums on the host, over a step's batches and all processes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.contracts import Batch, Output
from steadytrain.engine.parallel import Parallel
from steadytrain.errors import UsageError
from steadytrain.processes import Processes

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
    sums = {"count": 0.0, "examples": 0.0}
    names: list[str] = []
    terms: list[Any] = []
    for at, output in enumerate(outputs):
        batch, named = batches[at], named_sums(output)
        if with_objective:
            named[OBJECTIVE] = output.loss if output.objective is None else output.objective
        names += named
        # Every process must report the same names.
        terms += [0.0] * len(named) if batch.filler else named.values()
        if not batch.filler:
            sums["count"] += output.count
            sums["examples"] += len(batch.samples)
    if parallel.on_host:
        values, norms = list(map(_host_sum, terms)), list(map(_host_norm, gradients))
    else:
        values = read_sums([*terms, *map(_device_norm, gradients)], on_host=False)
        norms = values[len(terms) :]
    for at, name in enumerate(names):
        sums[name] = sums[name] + values[at] if name in sums else values[at]
    processes = parallel.processes
    if processes.count == 1:
        return sums, norms
    counted = parallel.shards_gradients or processes.is_main
    totals = processes.sum([*sums.values(), *(norm * norm if counted else 0.0 for norm in norms)])
    shared = list(map(math.sqrt, totals[len(sums) :]))
    if not (batches or parallel.shards_gradients):  # an update has had its hands on the gradients
        _check_alike(math.hypot(*norms), math.hypot(*shared), processes)
    return dict(zip(sums, totals, strict=False)), shared


def _check_alike(norm: float, mains: float, processes: Processes) -> None:
    if processes.any(abs(norm - mains) > 1e-5 * mains):
        raise UsageError(
            "The update has changed the gradients differently in each process, so their models would drift apart. "
            "Draw random numbers from a generator that is seeded with step.number."
        )


def _host_norm(grads: list[Tensor]) -> float:
    return math.hypot(*map(Tensor.item, _norms(grads))) if grads else 0.0


def _device_norm(grads: list[Tensor]) -> Any:
    return torch.linalg.vector_norm(torch.stack(list(_norms(grads)))) if grads else 0.0


def _norms(grads: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])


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
    if (axes := value.ndim) == 1:
        return float(sum(value.tolist()))
    return float(value.sum().item() if axes else value.item())
