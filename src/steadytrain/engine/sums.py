"""From what a task returns, to sums on the host, over a step's batches and all processes."""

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
COUNT_OF = "count/"  # and the name of a metric that has a count of its own
ADDS_PARTS = f"{COUNT_OF}/adds parts"  # present if the loss is to be reported as the sum of its parts' means


def named_sums(output: Output) -> dict[str, Any]:
    sums = {"count": output.count, "loss": output.loss, **output.metrics}
    for name, part in output.parts.items():
        sums[f"parts/{name}"] = part
    for name, count in output.metric_counts.items():
        sums[COUNT_OF + name] = count
    if notes_on(output).adds_its_parts:
        sums[ADDS_PARTS] = 1
    return sums


def add_batch(totals: dict[str, float], sums: dict[str, float], counts: bool = True) -> None:
    """A sum over nothing adds nothing, even if it is NaN. Its name is entered all the same."""
    if counts and not totals and all(sums.values()):  # the usual case, sooner done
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
    """A step's sums, and the norm of each list of gradients, over all processes."""
    named = list(map(named_sums, outputs))
    for at, output in enumerate(outputs if with_objective else ()):
        named[at][OBJECTIVE] = output.loss if output.objective is None else output.objective
    if parallel.on_host:
        read = [{name: host_sum(term) for name, term in one.items()} for one in named]
        norms = list(map(_host_norm, gradients))
    else:
        terms = [term for one in named for term in one.values()]
        values = iter(read_sums([*terms, *map(_device_norm, gradients)], on_host=False))
        read, norms = [{name: next(values) for name in one} for one in named], list(values)
    sums: dict[str, float] = {}
    for at, batch in enumerate(batches):
        read[at]["examples"] = float(len(batch.samples))
        add_batch(sums, read[at], not batch.filler)
    processes = parallel.processes
    if processes.count == 1:
        return sums, norms
    counted = parallel.shards_gradients or processes.is_main
    totals = processes.sum([*sums.values(), *(norm * norm if counted else 0.0 for norm in norms)])
    shared = list(map(math.sqrt, totals[len(sums) :]))
    if not (batches or parallel.shards_gradients):  # users' code has had its hands on the gradients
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
