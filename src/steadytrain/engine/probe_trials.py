"""Cuts a batch in two, and compares what a loss gives for the batch and for its pieces. The probe uses this."""

import math
import statistics
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.boundary.losses import Form, in_form, notes_on, run_loss
from steadytrain.boundary.media import take_media
from steadytrain.boundary.scalars import host_sum
from steadytrain.contracts import Batch, Data, Loss, Output, Shard, State
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.metrics import is_whole_metric
from steadytrain.state import modes
from steadytrain.state.snapshot import Snapshot
from steadytrain.tensors import cloned

Cut = tuple[Batch, list[Batch]]  # a batch, and its pieces
Claim = tuple[str, Form | None]  # a value's name, and for a bare one a form that it may have

# A random value is tried so often, and may differ by so many standard deviations. With normal noise, chance then
# misleads in 1 of 10,000 comparisons.
_REPEATS, _DEVIATIONS = 6, 4.0
NOTHING = 1e-6  # a value or a difference up to this counts as 0


def sliced(batch: Batch) -> Cut:
    """Cuts each array along its first axis that is as long as the batch, and raises if one has none.

    The pieces keep the batch's padding. They are of unequal size, or a mean of their means would pass for the
    batch's. A single sample is doubled.
    """
    size = len(batch.samples)
    rows = list(range(size)) if size > 1 else [0, 0]
    first = min(len(rows) // 3 + 1, len(rows) - 1) + (len(rows) == 6)
    whole, *pieces = (
        replace(batch, data=_take(batch.data, some, size), samples=some)
        for some in (rows, rows[:first], rows[first:])
    )
    return whole, pieces


def _take(value: Any, rows: list[int], size: int) -> Any:
    if isinstance(value, Tensor | np.ndarray) and size in value.shape:
        return value[(slice(None),) * value.shape.index(size) + (rows,)]
    if isinstance(value, Mapping):
        taken = {key: _take(item, rows, size) for key, item in value.items()}
        return type(value)(taken) if isinstance(value, UserDict) else taken
    if isinstance(value, list | tuple):
        if len(value) == size and not all(map(_is_column, value, [size] * size)):
            return [value[row] for row in rows]
        columns = [_take(column, rows, size) for column in value]
        return value._make(columns) if hasattr(value, "_make") else type(value)(columns)
    if value is None or isinstance(value, str):
        return value
    raise ValueError("This has no row for each sample.")


def _is_column(value: Any, size: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,)


def collated_apart(data: Data, split: str, seed: int, shard: Shard, position: State) -> Iterator[Batch]:
    """Yields the two pieces of the batch at that position, as twice as many processes would get them."""
    for half in (0, 1):
        with closing(data.stream(split, seed, Shard(2 * shard.rank + half, 2 * shard.processes))) as stream:
            stream.load_state_dict(dict(position))
            yield next(stream)


class _Value(NamedTuple):
    """A value's sum and count, over one batch or several."""

    total: float
    items: float
    is_tally: bool  # the total is a whole number, which rounding may move by one


@dataclass
class Comparison:
    """What one claim gave for a batch and for its pieces, in each trial."""

    whole: list[float] = field(default_factory=list)
    pieces: list[float] = field(default_factory=list)
    slack: float = NOTHING

    @property
    def means(self) -> tuple[float, float]:
        """The mean over the trials for the whole batch, and that for its pieces."""
        return sum(self.whole) / len(self.whole), sum(self.pieces) / len(self.pieces)

    @property
    def gap(self) -> float:
        """The difference of the two means, relative to the larger. It is 0 if the whole batch's is not finite."""
        whole, pieces = self.means
        if not math.isfinite(whole):
            return 0.0
        return (
            abs(whole - pieces) / max(abs(whole), abs(pieces), NOTHING) if math.isfinite(pieces) else math.inf
        )

    def holds(self, tolerance: float | None) -> bool:
        """Returns whether the two means agree, allowing for noise.

        Without a tolerance it fails only by a factor of about 2, as when a mean is taken for a sum.
        """
        whole, pieces = self.means
        if self.gap <= (tolerance or 0) or not math.isfinite(pieces):
            return not tolerance or self.gap <= tolerance
        noise = math.sqrt(sum(map(statistics.pvariance, (self.whole, self.pieces))) / 2)
        is_doubled = whole * pieces > 0 and 0.375 < self.gap < 0.6
        return abs(whole - pieces) <= self.slack + _DEVIATIONS * noise or not (tolerance or is_doubled)


@dataclass
class Trials:
    """Runs one loss on batches and their pieces, with the model's layers in eval mode."""

    evaluator: Evaluator
    loss: Loss | None
    is_training: bool = False  # what `model.training` says
    is_optimised: bool = False  # so its objective matters, and it may need gradients inside
    steps_are_cut: bool = False  # by accumulation, or among processes

    def __post_init__(self) -> None:
        self._parallel = self.evaluator.parallel
        weights = {weight.dtype for weight in self._parallel.model.parameters() if weight.is_floating_point()}
        self._is_narrow = any(dtype.itemsize < 4 for dtype in weights)
        # A GPU may round to TF32.
        self.tolerance = 5e-2 if self._is_narrow else 1e-5 if self._parallel.on_host else 5e-3
        self.claims: dict[str, list[Any]] = {}  # by name, the forms that it may have, the likeliest first
        self.keys: dict[str, str] = {}  # under which each bare one's form is kept
        self.excused: set[str] = set()  # names that may depend on the cut

    @contextmanager
    def running(self) -> Iterator["Trials"]:
        """Sets the model and the task up for trials, and afterwards undoes all that the trials have changed."""
        model = self._parallel.model
        with self.evaluator.leaving_attributes() as found, self.evaluator.isolated(), modes.evaluating(model):
            for path, holder in found.holders.items():
                if path.startswith("task.") and isinstance(holder.thing, nn.Module):
                    holder.thing.training = False
            model.training, self._found = self.is_training, Snapshot(found.roots)
            try:
                yield self
            finally:
                model.training = False

    def refuted(self, failing: set[Claim]) -> bool:
        """Returns whether some value has no form left."""
        claims = ((name, forms) for name, forms in self.claims.items() if name not in self.excused)
        return any(all((name, form) in failing for form in forms) for name, forms in claims)

    def compare(
        self, cut: Callable[[], Cut], tolerance: float | None
    ) -> tuple[dict[Claim, Comparison], set[Claim]]:
        """Returns each claim's comparison, and the failing claims. Both are empty if the cut or the loss raises."""
        pieces: Any = None
        with suppress(Exception):
            pieces = cut()
        if self._parallel.processes.any(pieces is None):
            return {}, set()
        # A doubtful result is tried several times. Whatever then varies, by chance or as state moves on, is noise.
        for repeats in (1, _REPEATS):
            compared = self._compare(pieces[0], pieces[1], repeats)
            failing = {claim for claim, comparison in compared.items() if not comparison.holds(tolerance)}
            is_plain = all(
                comparison.gap <= self.tolerance
                for claim, comparison in compared.items()
                if claim not in failing
            )
            if not self.refuted(failing) and (is_plain or all(form is None for _, form in compared)):
                break
        return compared, failing

    def _compare(self, whole: Batch, pieces: list[Batch], repeats: int) -> dict[Claim, Comparison]:
        compared: dict[Claim, Comparison] = {}
        for _ in range(repeats):
            of_whole, of_pieces = (self._totals(some, is_fresh=repeats == 1) for some in ([whole], pieces))
            for claim, (total, count, is_tally) in of_whole.items():
                if count and claim in of_pieces:
                    comparison = compared.setdefault(
                        claim, Comparison(slack=1.5 / count if is_tally else NOTHING)
                    )
                    comparison.whole.append(total / count)
                    comparison.pieces.append(of_pieces[claim].total / (of_pieces[claim].items or math.nan))
        return compared

    def _totals(self, batches: list[Batch], is_fresh: bool) -> dict[Claim, _Value]:
        """Adds up the batches of all processes, which therefore come to one verdict."""
        mine: list[dict[Claim, _Value]] | None = None
        # Gradients cost memory, so they are on only for a loss that fails without them, as a gradient penalty does.
        may_need_gradients = self.is_optimised and not self._parallel.shards_gradients
        for has_gradients in (False, True)[: 1 + may_need_gradients]:
            # A loss need not take part of a batch.
            with suppress(Exception), torch.set_grad_enabled(has_gradients):
                mine = [self._values(batch, is_fresh) for batch in batches]
                break
        everyone: Any = self._parallel.processes.gather((mine, self.claims, self.keys, self.excused))
        totals: dict[Claim, _Value] = {}
        for _, claims, keys, excused in reversed(everyone):
            self.claims, self.keys, self.excused = (
                self.claims | claims,
                self.keys | keys,
                self.excused | excused,
            )
        if any(values is None for values, *_ in everyone):
            return totals
        for claim, value in (
            pair for values, *_ in everyone for of_batch in values for pair in of_batch.items()
        ):
            total, count, _ = totals.get(claim, (0.0, 0.0, False))
            totals[claim] = value._replace(
                total=total + (value.total if value.items else 0), items=count + value.items
            )
        return totals

    def _values(self, batch: Batch, is_fresh: bool) -> dict[Claim, _Value]:
        parallel, samples = self._parallel, len(batch.samples)
        if is_fresh:
            self._found.put_back(self.evaluator.attributes.caches)
        parallel.task.reset()
        data = cloned(self.evaluator.on_device(batch))
        with self.evaluator.autocast if self._is_narrow else nullcontext():
            output = run_loss(self.loss, parallel.task, parallel.model, data, samples, watches=True)
        take_media(output)
        values = {}
        for name, own in self._sums_in(output).items():
            claims: dict[Any, Any] = {None: own}
            if bare := notes_on(output).bare.get(name):
                claims = {form: in_form(bare, form, samples) for form in bare.forms}
                self.keys[name] = bare.key
                self.excused.update([name] if bare.is_excused else [])
            # A piece may show fewer forms than its batch, as when the loss of its one sample looks like a scalar.
            for form in self.claims.setdefault(name, list(claims)):
                total, count = claims.get(form, own)
                is_tally = not torch.as_tensor(total).is_floating_point()
                values[name, form] = _Value(host_sum(total), host_sum(count), is_tally)
        return values

    def _sums_in(self, output: Output) -> dict[str, tuple[Any, Any]]:
        """Returns each sum that is not declared a `Mean`, with its count."""
        notes = notes_on(output)
        sums = {"loss": output.loss, **{f"parts/{name}": part for name, part in output.parts.items()}}
        sums |= {name: metric for name, metric in output.metrics.items() if not is_whole_metric(metric)}
        if output.objective is not None and self.is_optimised and not notes.is_undivided:
            sums["objective"] = output.objective
        # If steps are never cut, a sum of parts may depend on the cut: it trains whole, and is logged by part.
        if notes.adds_its_parts and not self.steps_are_cut:
            self.excused.add("loss")
        declared = notes.declared - notes.bare.keys()
        return {
            name: (
                total.detach() if isinstance(total, Tensor) else total,
                output.metric_counts.get(name, output.count),
            )
            for name, total in sums.items()
            if name not in declared
        }
