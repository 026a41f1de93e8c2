"""Adds up what a task returns, over a step's batches and all processes, into floats on the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.boundary.losses import notes_on
from steadytrain.boundary.scalars import host_sum, read_sums
from steadytrain.contracts import Batch, Output
from steadytrain.errors import UsageError
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.torch_private import norm_of_each

# Keys among the sums. The slash keeps them apart from a task's metrics.
OBJECTIVE = "objective/"
COUNT_OF = "count/"  # followed by the name of a metric that has a count of its own
ADDS_PARTS = f"{COUNT_OF}/adds parts"  # present if the loss is to be reported as the sum of its parts' means


def named_sums(output: Output) -> dict[str, Any]:
    """Returns an output's count, loss, metrics, parts and their own counts, in one flat dict."""
    sums = {"count": output.count, "loss": output.loss, **output.metrics}
    for name, part in output.parts.items():
        sums[f"parts/{name}"] = part
    for name, count in output.metric_counts.items():
        sums[COUNT_OF + name] = count
    if notes_on(output).adds_its_parts:
        sums[ADDS_PARTS] = 1
    return sums


def add_batch(totals: dict[str, float], sums: dict[str, float], counts: bool = True) -> None:
    """Adds a batch's sums to `totals`. A sum over nothing adds 0, even if it is NaN; so do all without `counts`."""
    if counts and not totals and all(sums.values()):  # a fast path for the usual case
        totals.update(sums)
        return
    count = sums["count"]
    for name, value in sums.items():
        if not (counts and (sums.get(COUNT_OF + name, count) or name.startswith(COUNT_OF))):
            value = 0.0
        totals[name] = totals[name] + value if name in totals else value


def add_up(
    batches: Sequence[Batch],
    outputs: Sequence[Output],
    gradients: Sequence[list[Tensor]],
    parallel: Parallel,
    with_objective: bool,
) -> tuple[dict[str, float], list[float]]:
    """Returns a step's sums, and the norm of each list of gradients, over all processes. All must call it."""
    named = list(map(named_sums, outputs))
    for at, output in enumerate(outputs if with_objective else ()):
        named[at][OBJECTIVE] = output.loss if output.objective is None else output.objective
    if parallel.on_host:
        read = [{name: host_sum(term) for name, term in of_batch.items()} for of_batch in named]
        norms = list(map(_host_norm, gradients))
    else:
        terms = [term for of_batch in named for term in of_batch.values()]
        values = iter(read_sums([*terms, *map(_device_norm, gradients)], on_host=False))
        read, norms = [{name: next(values) for name in of_batch} for of_batch in named], list(values)
    sums: dict[str, float] = {}
    for at, batch in enumerate(batches):
        read[at]["examples"] = float(len(batch.samples))
        add_batch(sums, read[at], not batch.filler)
    processes = parallel.processes
    if processes.count == 1:
        return sums, norms
    # Under DDP every process has the same gradients, so only the main one's norm is counted.
    counted = parallel.shards_gradients or processes.is_main
    totals = processes.sum([*sums.values(), *(norm * norm if counted else 0.0 for norm in norms)])
    shared = list(map(math.sqrt, totals[len(sums) :]))
    if not (batches or parallel.shards_gradients):  # measured again, after users' code may have changed them
        _check_alike(math.hypot(*norms), math.hypot(*shared), processes)
    return dict(zip(sums, totals, strict=False)), shared


def _check_alike(norm: float, mains: float, processes: Processes) -> None:
    if processes.any(abs(norm - mains) > 1e-5 * mains):
        raise UsageError(
            "The update or a policy has changed the gradients differently in each process, so their models would "
            "drift apart. Draw random numbers from a generator that is seeded with the step's number."
        )


def _host_norm(grads: list[Tensor]) -> float:
    return math.hypot(*map(Tensor.item, _norms(grads))) if grads else 0.0


def _device_norm(grads: list[Tensor]) -> Any:
    return torch.linalg.vector_norm(torch.stack(list(_norms(grads)))) if grads else 0.0


def _norms(grads: list[Tensor]) -> Sequence[Tensor]:
    return norm_of_each([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
