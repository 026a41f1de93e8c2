"""Metrics declared in the config. Each is called once, on a whole split, so it need not be a mean."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from steadytrain.boundary.media import as_logged
from steadytrain.contracts import Media
from steadytrain.errors import UsageError, suggest
from steadytrain.values import import_function

_FIELDS = ("function", "batch", "output", "kwargs", "mode")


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
        """The outer names of the arrays that it takes."""
        return {str(field).partition("/")[0] for field in self._maps["output"].values()}

    def pick(self, batch: Any) -> dict[str, Any]:
        """The fields of one batch that this metric needs, by argument. A pair has `input` and `target`."""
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
        arrays = {**{name: picked[name] for name in self._maps["batch"]}, **self._select("output", outputs)}
        return {
            name: array.tolist() if array.dtype.kind == "U" else torch.tensor(array)
            for name, array in arrays.items()
        }

    def compute(self, arguments: Mapping[str, Any]) -> float | Media:
        return as_logged(self._function(**arguments, **self._maps["kwargs"]), self._key)
