"""Makes one pass over a held-out split, and leaves the model, the task and the random generators as they were."""

import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadytrain.boundary.arrays import flatten, join
from steadytrain.boundary.losses import run_loss
from steadytrain.boundary.media import apart, as_logged, take_media
from steadytrain.boundary.scalars import check_output, read_sums
from steadytrain.contracts import Batch, Media, Output
from steadytrain.engine.metrics import CustomMetric, WholeMetrics
from steadytrain.engine.sums import add_batch, named_sums
from steadytrain.engine.tags import gives_way, mean_scalars, prefix_of
from steadytrain.errors import UsageError
from steadytrain.hardware.devices import Precision
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.randomness import generators_preserved, seed_everything
from steadytrain.state import modes
from steadytrain.state.attributes import Attributes
from steadytrain.state.packing import copied
from steadytrain.state.snapshot import Snapshot, put_back
from steadytrain.state.train_state import dataset_key
from steadytrain.tensors import to_device


class Evaluation(NamedTuple):
    """The result of a pass."""

    metrics: dict[str, float]  # by tag
    arrays: dict[str, np.ndarray]
    media: dict[str, Media]  # by tag


@contextmanager
def using_averages(averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Copies the averages into their tensors, and afterwards restores the tensors' own values."""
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


class _Results:
    """Collects each batch's result in a pass: a tuple of its sums and then its samples and arrays, or None.

    On a CPU they are pickled into one buffer. A small array that stayed in the heap beside a batch's logits would
    keep malloc from using that block again, and memory would grow as if all logits were kept. On a GPU they are read
    only at the end, so that the device never waits for the host.
    """

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._pickled, self._count = io.BytesIO(), 0
        self._on_device: list[tuple[Any, ...] | None] = []

    def add(self, result: tuple[Any, ...] | None) -> None:
        if self._on_host:
            pickle.dump(self._with_floats(result), self._pickled, pickle.HIGHEST_PROTOCOL)
            self._count += 1
        else:
            self._on_device.append(result)

    def read(self) -> list[tuple[Any, ...] | None]:
        """Returns the results in order, with each sum as a float. Call it once."""
        if not self._on_host:
            return list(map(self._with_floats, self._on_device))
        with self._pickled as buffer:
            buffer.seek(0)
            return [pickle.load(buffer) for _ in range(self._count)]

    def _with_floats(self, result: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        if result is None:
            return None
        sums, *rest = result
        return dict(zip(sums, read_sums(list(sums.values()), self._on_host), strict=True)), *rest


class Evaluator:
    """Scores the weights that are in the model, on any batches."""

    def __init__(
        self,
        parallel: Parallel,
        precision: Precision,
        metrics: Mapping[str, Any] | None,
        attributes: Attributes,
    ) -> None:
        self.attributes = attributes
        self.parallel, self._task, self._device = parallel, parallel.task, parallel.device
        self.autocast = parallel.autocast(precision)
        self._checked_names: set[str] = set()
        self.whole_metrics = WholeMetrics(parallel)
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
        """Scores the batches of a split, or returns None if any process was told to stop. All must call it.

        With `names_only`, custom metrics are checked but not called.
        """
        gathering = keep_arrays or bool(self._task.wants_arrays or self._metrics)
        wanted = None if keep_arrays else self._wanted_arrays()
        media: dict[str, Any] = {}
        found, moved = self.attributes.snapshot(self._roots_for(split)), None
        try:
            with self.whole_metrics.preserved():
                in_order = self._pass(batches, should_stop, partial(self._step, gathering, wanted, media))
                if in_order is None:
                    return None
                whole = self.whole_metrics.compute(prefix_of(split))
            # `summarise` may read what the steps have gathered, and what it changes itself is meant to last.
            moved = found.changes(self.attributes.caches)
            return self._summary(split, in_order, whole, media, gathering, keep_arrays, names_only)
        finally:
            put_back(found.changes(self.attributes.caches) if moved is None else moved)

    def _roots_for(self, split: str) -> tuple[str, ...]:
        """Returns the roots that a pass may change. A split without its own dataset is cut from the training set."""
        key = dataset_key(split)
        return "model", "task", *([key] if key in self.attributes.roots else ["data.train", "data.held_out"])

    def leaving_attributes(self) -> AbstractContextManager[Snapshot]:
        """Undoes what is done inside to the attributes of the model, the task and the datasets."""
        return self.attributes.preserved(("model", "task", "data"))

    def meet_metrics(self, batch: Batch) -> None:
        """Learns which whole-split metrics the task returns, since each pass must reset them before it begins."""
        with self.leaving_attributes(), self.isolated(), modes.evaluating(self.parallel.model):
            self.whole_metrics.take(self.forward(batch), may_be_new=True)

    def _pass(
        self, batches: Iterable[Batch], should_stop: Callable[[], Any], step: Callable[[Batch], Any]
    ) -> list[tuple[Any, ...]] | None:
        """Returns what `step` gave for the batches of all processes, in order."""
        results, is_stopped, updates = _Results(self._device.type == "cpu"), False, list[Any]()
        self.whole_metrics.reset()
        with (
            self.isolated(),
            modes.evaluating(self.parallel.model),
            self.whole_metrics.holding_back() as held,
        ):
            for batch in batches:
                if is_stopped := should_stop():
                    break
                results.add(None if batch.filler else step(batch))
                updates.append(held[:])
                held.clear()
        everyone: list[Any] = self.parallel.processes.gather(
            None if is_stopped else (results.read(), updates)
        )
        if None in everyone:
            return None
        # A stream may give one process more batches than another.
        in_order, of_all = (
            chain.from_iterable(zip_longest(*by_process, fillvalue=()))
            for by_process in zip(*everyone, strict=True)
        )
        self.whole_metrics.apply(list(of_all))
        return [result for result in in_order if result]

    def _summary(
        self,
        split: str,
        in_order: list[tuple[Any, ...]],
        whole: dict[str, Any],
        media: dict[str, Any],
        gathering: bool,
        keep_arrays: bool,
        names_only: bool,
    ) -> Evaluation:
        totals: dict[str, float] = {}
        for sums, *_ in in_order:
            add_batch(totals, sums)
        prefix = prefix_of(split)
        values: dict[str, Any] = mean_scalars(prefix, totals, self._task.counts_tokens) | whole
        values |= {f"{prefix}/{name}": item for name, item in media.items()}
        arrays: dict[str, np.ndarray] = {}
        if gathering:
            _, samples, outputs, picked = zip(*in_order, strict=True)
            arrays, indices = join(outputs), list(chain.from_iterable(samples))
            self._add_whole_split(values, split, indices, arrays, picked, names_only)
            if "sample_index" in arrays:
                raise UsageError(
                    "The array name 'sample_index' is taken by the samples' indices. Rename yours."
                )
            arrays = (
                self._without_private(arrays) | {"sample_index": np.array(indices)} if keep_arrays else {}
            )
        scalars, media = apart(values)
        return Evaluation(scalars, arrays, media)

    def _wanted_arrays(self) -> set[str] | None:
        """Returns the names of the arrays that the task and the custom metrics read, or None for all."""
        task = self._task
        # A `summarise` of a subclass's own may read more than its parent has asked for.
        nearest = next(
            members
            for members in map(vars, (task, *type(task).__mro__))
            if {"wants_arrays", "summarise"} & set(members)
        )
        if "wants_arrays" not in nearest or not isinstance(of_task := task.wants_arrays or (), tuple):
            return None
        return set(chain(of_task, *(metric.outputs for metric in self._metrics)))

    def _without_private(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Drops the arrays that `wants_arrays` names with a leading underscore, which serve only `summarise`."""
        named = self._task.wants_arrays if isinstance(self._task.wants_arrays, tuple) else ()
        return {name: array for name, array in arrays.items() if not (name in named and name.startswith("_"))}

    def _add_whole_split(
        self,
        values: dict[str, Any],
        split: str,
        indices: list[int],
        arrays: dict[str, np.ndarray],
        picked: Sequence[Any],
        names_only: bool,
    ) -> None:
        """Adds what cannot be summed batch by batch: the task's `summarise`, and the custom metrics."""
        prefix, summary = prefix_of(split), self._task.summarise(split, indices, arrays)
        extra = [
            (name, as_logged(value, f"The '{name}' of {type(self._task).__name__}.summarise"))
            for name, value in summary.items()
        ]
        for metric, fields in zip(self._metrics, zip(*picked, strict=True), strict=True):
            arguments = metric.arguments(join(fields), arrays)
            with generators_preserved(self._device):
                extra.append((metric.name, math.nan if names_only else metric.compute(arguments)))
        summed = set(values)
        for name, value in extra:
            tag = f"{prefix}/{name}"
            if tag in summed and name in summary and (gives_way(tag) or isinstance(value, Media)):
                continue
            if tag in summed or (tag in values and not (gives_way(tag) or isinstance(values[tag], Media))):
                raise UsageError(f"metrics.{name}: the task already reports {tag}. Choose another name.")
            values[tag] = value

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Turns gradients off and fixes the seed, and afterwards restores the generators and the task's state."""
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
        data = self.on_device(batch)
        with self.autocast:
            return run_loss(None, self._task, self.parallel.model, data, len(batch.samples))

    def on_device(self, batch: Batch) -> Any:
        """Returns a batch's data on the model's device."""
        return batch.data if self._device.type == "cpu" else to_device(batch.data, self._device)

    def _step(
        self, gathering: bool, wanted: set[str] | None, media: dict[str, Any], batch: Batch
    ) -> tuple[Any, ...]:
        """Returns a batch's result for `_Results`, and adds to `media` those that this batch is the first to give."""
        sums = named_sums(output := self.forward(batch))
        if not sums.keys() <= self._checked_names:
            for name, item in take_media(output).items():
                if name not in media:
                    media[name] = as_logged(item, f"Output.metrics['{name}']")
            self.whole_metrics.take(output)
            check_output(output, len(batch.samples))
            sums = named_sums(output)  # now only the numbers
            self._checked_names.update(sums)
        if not gathering:
            return (sums,)
        arrays = output.arrays
        # If a metric names one that is not there, all stay, so that the error can suggest another.
        if wanted is not None and all(metric.outputs <= arrays.keys() for metric in self._metrics):
            arrays = {name: array for name, array in arrays.items() if name in wanted}
        picked = [flatten(metric.pick(batch.data)) for metric in self._metrics]
        return sums, list(batch.samples), flatten(arrays), picked
