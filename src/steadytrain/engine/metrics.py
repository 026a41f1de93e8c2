"""Metrics of a whole split: objects such as torchmetrics' that a task returns, and the config's custom `metrics`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from steadytrain.boundary.media import as_logged
from steadytrain.contracts import Media, Output
from steadytrain.contracts.settings import import_function
from steadytrain.errors import UsageError, suggest
from steadytrain.hardware.parallel import Parallel
from steadytrain.state.copying import host_copy
from steadytrain.state.digests import digest
from steadytrain.state.snapshot import preserved
from steadytrain.tensors import to_device

Updates = list[tuple[str, Any, Any]]  # calls of `update`: the metric's name, the arguments and the keywords

_FIELDS = ("function", "batch", "output", "kwargs", "mode")  # of an entry of `metrics`


def is_whole_metric(value: Any) -> bool:
    """Returns whether a value is a metric object: one with `update`, `compute` and `reset`."""
    return all(callable(getattr(value, method, None)) for method in ("update", "compute", "reset"))


class WholeMetrics:
    """The metric objects of training, or of evaluation. The task updates them, and this resets and computes them."""

    def __init__(self, parallel: Parallel) -> None:
        self._parallel = parallel
        self.objects: dict[str, Any] = {}  # by name

    def take(self, output: Output, may_be_new: bool = False) -> None:
        """Moves the metric objects from an output's metrics to `objects`. A new one needs `may_be_new`."""
        found = {name: value for name, value in output.metrics.items() if is_whole_metric(value)}
        for name, metric in found.items():
            if not may_be_new and self.objects.get(name) is not metric:
                raise UsageError(
                    f"Output.metrics['{name}'] must be the same object for every batch. Make it in the task's __init__."
                )
        self.objects |= found
        output.metrics = {name: value for name, value in output.metrics.items() if name not in found}

    def reset(self) -> None:
        """Resets every metric object, for a new epoch or pass."""
        for metric in self.objects.values():
            metric.reset()

    def preserved(self) -> AbstractContextManager[Any]:
        """Returns a context that undoes all changes to the metric objects, as for a batch that must not count."""
        return preserved({f"metrics.{name}": metric for name, metric in self.objects.items()})

    @contextmanager
    def holding_back(self) -> Iterator[Updates]:
        """On several processes, collects the updates for `apply`. torchmetrics joins the processes by itself."""
        updates: Updates = []
        objects = self.objects.items() if self._parallel.processes.count > 1 else ()
        held = {name: metric for name, metric in objects if not _is_torchmetrics(metric)}

        def note(name: str, *arguments: Any, **keywords: Any) -> None:
            updates.append((name, host_copy(arguments), host_copy(keywords)))

        for name, metric in held.items():
            vars(metric)["update"] = partial(note, name)
        try:
            yield updates
        finally:
            for metric in held.values():
                vars(metric).pop("update", None)

    def apply(self, batches: Sequence[Updates]) -> None:
        """Makes the held-back updates of all processes, so that the objects in each process see the whole split."""
        for name, arguments, keywords in (update for batch in batches for update in batch):
            arguments, keywords = to_device((arguments, keywords), self._parallel.device)
            self.objects[name].update(*arguments, **keywords)

    def compute(self, prefix: str) -> dict[str, Any]:
        """Returns the values, by tag, of the metrics that have had an update. All processes must call it."""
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


class CustomMetric:
    """One entry of `metrics`: a function, and the fields of the batch and the output that it takes."""

    def __init__(self, name: Any, spec: Any) -> None:
        self.name, self._key = name, f"metrics.{name}"
        if not isinstance(name, str) or not isinstance(spec, Mapping) or "function" not in spec:
            raise UsageError(f"{self._key}: a metric needs a string as its name, and a `function`.")
        if unknown := spec.keys() - set(_FIELDS):
            field = unknown.pop()
            raise UsageError(f"Unknown key {self._key}.{field}. {suggest(str(field), _FIELDS)}")
        function = spec["function"]
        self._function = (
            import_function(function, f"{self._key}.function") if isinstance(function, str) else function
        )
        if not callable(self._function):
            raise UsageError(f"{self._key}.function is not callable: {function!r}.")
        self._maps = {field: spec.get(field) or {} for field in _FIELDS[1:4]}
        self._check_arguments()

    def _check_arguments(self) -> None:
        given: set[str] = set()
        for field, arguments in self._maps.items():
            if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
                raise UsageError(
                    f"{self._key}.{field} must be a map whose keys are argument names, as strings."
                )
            if twice := given & arguments.keys():
                raise UsageError(f"{self._key}: the argument '{min(twice)}' is given twice.")
            given |= arguments.keys()
        try:
            inspect.signature(self._function).bind(**dict.fromkeys(given))
        except TypeError as error:
            raise UsageError(f"{self._key}: the arguments do not fit the function: {error}.") from error
        except ValueError:
            pass  # a built-in without a signature

    @property
    def outputs(self) -> set[str]:
        """The top-level names in `Output.arrays` that this metric reads."""
        return {str(field).partition("/")[0] for field in self._maps["output"].values()}

    def pick(self, batch: Any) -> dict[str, Any]:
        """Returns the fields of a batch that this metric needs, by argument. A pair has `input` and `target`."""
        if isinstance(batch, tuple | list):
            batch = {**dict(enumerate(batch)), "input": batch[0], "target": batch[-1]}
        return self._select("batch", batch)

    def _select(self, side: str, fields: Mapping[Any, Any]) -> dict[str, Any]:
        for argument, field in self._maps[side].items():
            if field not in fields:
                raise UsageError(
                    f"{self._key}.{side}.{argument}: the {side} has no field '{field}'. {suggest(str(field), fields)}"
                )
        return {argument: fields[field] for argument, field in self._maps[side].items()}

    def arguments(
        self, picked: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """Returns the function's arguments, as tensors or lists of text, from a split's joined fields and arrays."""
        arrays = {**{name: picked[name] for name in self._maps["batch"]}, **self._select("output", outputs)}
        return {
            name: array.tolist() if array.dtype.kind == "U" else torch.tensor(array)
            for name, array in arrays.items()
        }

    def compute(self, arguments: Mapping[str, Any]) -> float | Media:
        """Calls the function with these arguments and the entry's `kwargs`, and returns the value to log."""
        return as_logged(self._function(**arguments, **self._maps["kwargs"]), self._key)
