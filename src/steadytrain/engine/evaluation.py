"""One pass over a held-out split. It leaves the model, the task and the RNG as it found them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadytrain.arrays import flatten, join
from steadytrain.boundary import modes
from steadytrain.boundary.packing import copied
from steadytrain.boundary.scalars import as_scalar, check_output, read_sums
from steadytrain.contracts import Batch, BatchStream, Output
from steadytrain.engine.custom_metrics import CustomMetric
from steadytrain.engine.debugging import FEW
from steadytrain.engine.hardware import Precision, autocast
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.sums import add_batch, named_sums
from steadytrain.engine.tags import mean_scalars, on_step_axis, prefix_of
from steadytrain.errors import UsageError
from steadytrain.randomness import generators_preserved, seed_everything
from steadytrain.tensors import to_device


class Evaluation(NamedTuple):
    """The result of a pass."""

    metrics: dict[str, float]  # by tag
    arrays: dict[str, np.ndarray]


@contextmanager
def using_averages(averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    raw = {tensor: tensor.detach().clone() for tensor in averages}
    _assign(averages)
    try:
        yield
    finally:
        _assign(raw)


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)


class Evaluator:
    """Scores the weights that are in the model, on any batches."""

    def __init__(self, parallel: Parallel, precision: Precision, metrics: Mapping[str, Any] | None) -> None:
        self.parallel, self._task, self._device = parallel, parallel.task, parallel.device
        self._autocast = autocast(precision, self._device)
        self._checked_names: set[str] = set()
        self._metrics = [
            CustomMetric(name, spec) for name, spec in (metrics or {}).items() if spec is not None
        ]

    def run(
        self,
        split: str,
        batches: Iterable[Batch],
        *,
        keep_arrays: bool = False,
        should_stop: Callable[[], Any] = bool,
        names_only: bool = False,
    ) -> Evaluation | None:
        """None if any process was told to stop. With `names_only`, custom metrics are checked but not called."""
        gathering = keep_arrays or self._task.wants_arrays or bool(self._metrics)
        results: list[Any] | None = []
        with self.isolated(), modes.evaluating(self.parallel.model):
            for batch in batches:
                if should_stop():
                    results = None
                    break
                results.append(self._step(batch, gathering))  # type: ignore[union-attr]
        # Read only now, so that a GPU is never left waiting for the host.
        mine = results and [result and (self._read(result[0]), *result[1:]) for result in results]
        everyone: list[Any] = self.parallel.processes.gather(mine)
        if None in everyone:
            return None
        in_order = [result for result in chain.from_iterable(zip(*everyone, strict=True)) if result]
        totals: dict[str, float] = {}
        for sums, *_ in in_order:
            add_batch(totals, sums)
        prefix = prefix_of(split)
        scalars = mean_scalars(prefix, totals, self._task.counts_tokens)
        if not gathering:
            return Evaluation(scalars, {})
        _, samples, outputs, picked = zip(*in_order, strict=True)
        arrays, indices = join(outputs), list(chain.from_iterable(samples))
        extra = [
            (name, as_scalar(value, f"The '{name}' of {type(self._task).__name__}.summarise"))
            for name, value in self._task.summarise(split, indices, arrays).items()
        ]
        for metric, fields in zip(self._metrics, zip(*picked, strict=True), strict=True):
            arguments = metric.arguments(join(fields), arrays)
            with generators_preserved(self._device):
                extra.append((metric.name, math.nan if names_only else metric.compute(arguments)))
        for name, value in extra:
            if f"{prefix}/{name}" in scalars:
                raise UsageError(
                    f"metrics.{name}: the task already reports {prefix}/{name}. Choose another name."
                )
            scalars[f"{prefix}/{name}"] = value
        if "sample_index" in arrays:
            raise UsageError("The array name 'sample_index' is taken by the samples' indices. Rename yours.")
        return Evaluation(scalars, {**arrays, "sample_index": np.array(indices)} if keep_arrays else {})

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """For a pass without gradients, after which training goes on as if there had been none."""
        carried = copied(self._task.state_dict(), "task.state_dict()")
        with generators_preserved(self._device), torch.no_grad(), self.parallel.evaluating():
            seed_everything(0)  # a model that samples scores the same in the run and in the tools
            self._task.reset()
            try:
                with self.parallel.processes.failing_together():
                    yield
            finally:
                self._task.load_state_dict(carried)

    def forward(self, batch: Batch) -> Output:
        if batch.fresh:
            self._task.reset()
        data = batch.data if self._device.type == "cpu" else to_device(batch.data, self._device)
        with self._autocast:
            return self._task.step(self.parallel.model, data)

    def _step(self, batch: Batch, gathering: bool) -> tuple[Any, ...] | None:
        if batch.filler:
            return None
        sums = named_sums(output := self.forward(batch))
        if not sums.keys() <= self._checked_names:
            check_output(output, len(batch.samples))
            self._checked_names.update(sums)
        if not gathering:
            return (sums,)
        picked = [flatten(metric.pick(batch.data)) for metric in self._metrics]
        return sums, list(batch.samples), flatten(output.arrays), picked

    def _read(self, sums: dict[str, Any]) -> dict[str, float]:
        return dict(zip(sums, read_sums(list(sums.values()), self._device.type == "cpu"), strict=True))


def batch_limits(validate_every: Any, validation_batches: Any, debug: Any) -> dict[str, int | None]:
    """How many batches of a held-out set are read: by "epoch", in the "test", and by "step" if that is on."""
    few = FEW if debug in ("quick", "overfit") else None
    if validate_every:
        return {"epoch": few, "test": few, "step": few or validation_batches}
    return {"epoch": few or validation_batches, "test": few}


@dataclass
class Validation:
    """A run's validation sets. They are scored on the averaged weights, where there are any."""

    evaluator: Evaluator
    streams: Mapping[str, BatchStream]  # by split
    averages: Callable[[], Mapping[Tensor, Tensor]]
    keep_arrays: bool  # of "valid", at an epoch's end
    limits: Mapping[str, int | None]  # from `batch_limits`

    def __post_init__(self) -> None:
        self._starts = {split: stream.state_dict() for split, stream in self.streams.items()}

    def tags(self) -> set[str]:
        """Those of an epoch. It runs one batch of each set to learn them."""
        passes = (
            self.evaluator.run(split, self._batches(split, 1), names_only=True) for split in self.streams
        )
        return {tag for one in passes if one for tag in one.metrics}

    def run(self, should_stop: Callable[[], bool], by_step: bool = False) -> Evaluation | None:
        """None if it was told to stop."""
        joined = Evaluation({}, {})
        with using_averages(self.averages() if self.streams else {}):
            for split in self.streams:
                one = self.evaluator.run(
                    split,
                    self._batches(split, self.limits.get("step" if by_step else "epoch")),
                    keep_arrays=self.keep_arrays and split == "valid" and not by_step,
                    should_stop=should_stop,
                )
                if one is None:
                    return None
                joined.metrics.update(
                    {on_step_axis(tag) if by_step else tag: one.metrics[tag] for tag in one.metrics}
                )
                joined.arrays.update(one.arrays)
        return joined

    def _batches(self, split: str, limit: int | None) -> Iterator[Batch]:
        self.streams[split].load_state_dict(self._starts[split])
        return islice(self.streams[split].one_pass(), limit)
