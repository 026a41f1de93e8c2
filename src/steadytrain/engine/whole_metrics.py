"""Metrics of a whole split: the objects with `update`, `compute` and `reset` that a task returns among its metrics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from steadytrain.boundary.media import as_logged
from steadytrain.contracts import Output
from steadytrain.engine.parallel import Parallel
from steadytrain.errors import UsageError
from steadytrain.runs.snapshots import snapshot
from steadytrain.state.digests import digest
from steadytrain.state.snapshot import preserved
from steadytrain.tensors import to_device

Updates = list[tuple[str, Any, Any]]  # calls of `update`: the metric's name, the arguments and the keywords


def is_whole_metric(value: Any) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("update", "compute", "reset"))


class WholeMetrics:
    """Those of training, or of evaluation. The task updates them, and this resets and computes them."""

    def __init__(self, parallel: Parallel) -> None:
        self._parallel = parallel
        self.objects: dict[str, Any] = {}  # by name

    def take(self, output: Output, may_be_new: bool = False) -> None:
        """Takes them out of its metrics."""
        found = {name: one for name, one in output.metrics.items() if is_whole_metric(one)}
        for name, one in found.items():
            if not may_be_new and self.objects.get(name) is not one:
                raise UsageError(
                    f"Output.metrics['{name}'] must be the same object for every batch. Make it in the task's __init__."
                )
        self.objects |= found
        output.metrics = {name: one for name, one in output.metrics.items() if name not in found}

    def reset(self) -> None:
        for metric in self.objects.values():
            metric.reset()

    def preserved(self) -> AbstractContextManager[Any]:
        """For a batch that must not count."""
        return preserved({f"metrics.{name}": one for name, one in self.objects.items()})

    @contextmanager
    def holding_back(self) -> Iterator[Updates]:
        """On several processes, collects the updates for `apply`. torchmetrics joins the processes by itself."""
        updates: Updates = []
        objects = self.objects.items() if self._parallel.processes.count > 1 else ()
        held = {name: one for name, one in objects if not _is_torchmetrics(one)}

        def note(name: str, *arguments: Any, **keywords: Any) -> None:
            updates.append((name, snapshot(arguments), snapshot(keywords)))

        for name, metric in held.items():
            vars(metric)["update"] = partial(note, name)
        try:
            yield updates
        finally:
            for metric in held.values():
                vars(metric).pop("update", None)

    def apply(self, batches: Sequence[Updates]) -> None:
        """Takes the updates of all processes, so that each one's objects see the whole split."""
        for name, arguments, keywords in (update for batch in batches for update in batch):
            arguments, keywords = to_device((arguments, keywords), self._parallel.device)
            self.objects[name].update(*arguments, **keywords)

    def compute(self, prefix: str) -> dict[str, Any]:
        """Returns their values by tag, but not that of one which has had no update. All processes must call it."""
        values = {}
        for name, metric in self.objects.items():
            if self._parallel.processes.any(self._has_updates(metric)):
                with self.preserved():
                    result = metric.compute()
                    named = result.items() if isinstance(result, Mapping) else [("", result)]
                    for key, value in named:
                        tag = f"{prefix}/{name}/{key}".rstrip("/")
                        values[tag] = as_logged(value, f"What Output.metrics['{name}'] computes")
        return values

    def _has_updates(self, metric: Any) -> bool:
        with self.preserved():
            present = digest(metric)
            metric.reset()
            return digest(metric) != present


def _is_torchmetrics(metric: Any) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(metric).__mro__)
