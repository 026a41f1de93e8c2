"""Compares two traces of a step, stage by stage, and says where they part."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from steadytrain.reproduce.locate.calls import Alignment, Blame, Event
from steadytrain.reproduce.locate.summaries import (
    GIVEN_ROUNDING,
    Summary,
    differing_weights,
    distance,
    distance_of_lists,
    distance_of_numbers,
    pair_up,
    pooled,
)
from steadytrain.reproduce.locate.tracing import Call, Pass, Trace

STAGES = {
    "init": "the first weights",
    "batch": "the batch",
    "forward": "the forward pass",
    "loss": "the loss",
    "gradient": "the backward pass",
    "update": "the update",
    "validation": "validation",
}
QUIET = 1e-11  # float64's rounding stays below this within a step
_LEAST_CHANGE = 5e-7  # about four times float32's epsilon
_GROWTH = 1e3  # A difference may grow so many times on its way through a step,
_MOST = 1e-2  # up to this size,
_WIDEST = 0.5  # or in the cases that `Tolerance.limit` names, this.
_SHRINKING = 30
_ROUNDING_OF_16_BITS = 2**-10  # stands for the size of a difference that float64 does not show
# A tensor's difference is measured against at least this share of the whole model's norm.
_SMALL_SHARE = 1e-2


class Finding(NamedTuple):
    """Where two sides part. The first five fields are those of `verify --json`."""

    step: int
    stage: str
    where: str | None
    size: float  # relative
    kind: str = "change"  # or "rounding"
    source: str = ""
    what: str = ""  # a sentence on what differs
    is_unproven: bool = False  # It is called rounding by its size alone, since float64 could not be had.

    @property
    def moment(self) -> tuple[int, int]:
        """The step and the stage, as numbers that sort findings in time."""
        return self.step, list(STAGES).index(self.stage)

    def as_json(self) -> dict[str, object]:
        """Returns the public fields."""
        return dict(zip(self._fields[:5], self, strict=False)) | {"size": float(f"{self.size:.3g}")}

    def __str__(self) -> str:
        place = f", at {self.where}" if self.where else ""
        place += f" ({self.source})" if self.source else ""
        verdict = (
            "That is rounding, not a change."
            if self.kind == "rounding"
            else "That is a change, not rounding."
        )
        if self.is_unproven:
            verdict = (
                "That may be rounding. Without float64 a small change looks the same, so it does not pass."
            )
        when = f"at step {self.step}, in" if self.step or self.stage != "init" else "in"
        return f"They part {when} {STAGES[self.stage]}{place}.\n{self.what} {verdict}"


class Answer(NamedTuple):
    """What `verify` has to say."""

    text: str
    finding: Finding | None = None
    is_only_rounding: bool = False  # Every step was compared in float64, and none shows a change.
    expects_rounding: bool = False  # as for a pin from another processor


def figure(size: float) -> str:
    """Returns a relative size as it is shown, such as 4e-3 or 0.35."""
    return f"{size:.2g}" if size >= 0.01 else f"{size:.0e}".replace("e-0", "e-")


@dataclass
class Tolerance:
    """Decides which differences count, as a step is gone through in order.

    Once a small difference has passed, what follows from it may be larger. So a change is a jump.
    """

    least: float  # No smaller difference counts.
    quiet: float  # Up to here two values are as good as the same.
    passed: float = 0.0  # the largest difference that has not counted

    @classmethod
    def exact(cls) -> "Tolerance":
        """Counts every bit."""
        return cls(0.0, 0.0)

    @classmethod
    def of_float64(cls) -> "Tolerance":
        """Passes only what a constant that was computed in float32 can explain."""
        return cls(_LEAST_CHANGE, QUIET)

    @classmethod
    def by_size(cls, epsilon: float) -> "Tolerance":
        """Passes all that rounding might explain in a type with this epsilon. It misses small changes."""
        return cls(max(1e-4, 8 * epsilon), epsilon)

    def counts(self, size: float, stage: str) -> bool:
        """Returns whether a difference is too large, and otherwise allows for it from here on."""
        return bool(self.counting({"": size}, stage))

    def counting(self, sizes: Mapping[str, float], stage: str) -> dict[str, float]:
        """Does as `counts` for differences of which none follows from another, and returns those that count."""
        limit = self.limit(stage)
        self.passed = max([self.passed, *(size for size in sizes.values() if size <= limit)])
        return {name: size for name, size in sizes.items() if size > limit}

    def limit(self, stage: str) -> float:
        """Returns the largest difference that would pass now. `stage` is one of `STAGES`, or "logged"."""
        limit = max(self.least, min(_GROWTH * self.passed, _MOST))
        if self.least and stage in ("init", "batch", "logged"):
            limit = max(limit, GIVEN_ROUNDING)
        if self.passed <= QUIET:
            return limit
        # Rounding beyond float64's can put a value on the other side of a ReLU's kink, or change a prediction. And
        # Adam magnifies a gradient that is nearly zero to a whole step.
        if stage == "gradient":
            return max(limit, 2 * _MOST, min(8 * self.least, _WIDEST))
        if stage in ("update", "logged"):
            return _WIDEST if self.quiet > QUIET else max(limit, min(_GROWTH * self.passed, _WIDEST))
        return limit

    @property
    def noise(self) -> float:
        """The largest difference that shows no effect of one that has counted."""
        return max(self.quiet, 10 * self.passed)


def compare_first_weights(
    old: Mapping[str, Summary], new: Mapping[str, Summary], tolerance: Tolerance, step: int = 0
) -> Finding | None:
    """Returns the first parameter that differs, in the model's order. `step` is the one after which they are read."""
    sizes = tolerance.counting(differing_weights(old, new), "init")
    if not sizes:
        return None
    (name, size), *others = sizes.items()
    ours, theirs = pair_up(old, new)[name]
    what = f"It differs by {figure(size)}" + _and_others(len(others))
    if ours.count != theirs.count:
        what = f"Its shape was {ours.shape}, and is {theirs.shape}."
    elif size > 0.7 and others and math.isclose(ours.norm, theirs.norm, rel_tol=3 / math.sqrt(ours.count)):
        what += " Its scale is the same, so the random numbers may have shifted, as when a layer is added or moved."
    return Finding(step, "update" if step else "init", name, size, what=what)


def _against(before: float, now: float, size: float) -> str:
    return f"is {now:.8g} against {before:.8g}" if size > 1e-6 else f"differs by {figure(size)}"


def _and_others(count: int) -> str:
    return f", and {count} other parameter{'s differ' if count > 1 else ' differs'} too." if count else "."


def _without_noise(named: Mapping[str, Summary], traced: Pass, tolerance: Tolerance) -> dict[str, Summary]:
    """Leaves out each parameter whose gradient is only rounding, such as a bias before batch norm."""
    least = 10 * tolerance.quiet * pooled(traced.gradients.values()).norm
    noise = {name for name, gradient in traced.gradients.items() if gradient.norm < least}
    return {name: summary for name, summary in named.items() if name not in noise}


def drift_between(old: Trace, new: Trace, tolerance: Tolerance) -> float:
    """Returns how far apart the weights were when the step began."""
    if not (old.passes and new.passes):
        return 0.0
    ours, theirs = (
        _without_noise(trace.passes[0].weights, trace.passes[0], tolerance) for trace in (old, new)
    )
    scale = pooled(ours.values()).norm
    sizes = (
        distance(*pair, scale) for pair in pair_up(ours, theirs).values() if pair[0].count == pair[1].count
    )
    return max(sizes, default=0.0)


def compare(old: Trace, new: Trace, tolerance: Tolerance, shift: Finding | None = None) -> Finding | None:
    """Returns the first difference that counts and has an effect. `shift` is where the random numbers parted before."""
    return next(_Comparison(old, new, tolerance, shift).findings(), None)


def shift_before(step: int) -> Finding:
    """Returns the finding for two sides that stand at this step with the same weights, but other random states."""
    when = "by this step" if step else "while the run is built"
    what = (
        f"The weights are the same, but the random numbers shift, since one side draws more of them {when}."
    )
    return Finding(step, "update" if step else "init", None, 0.0, what=what)


def find_shift(old: Trace, new: Trace) -> Finding | None:
    """Returns where in this step the random generators fall out of step, if they do."""
    what = "The random numbers shift there, since one side draws more of them."
    for ours, theirs in zip(old.passes, new.passes, strict=False):
        alignment = Alignment(ours.calls, theirs.calls)
        for event in alignment.events:
            if event.random(event.old) != event.random(event.new):
                return _at(alignment.blame(event).call, Finding(new.step, "forward", None, 0.0, what=what))
        if ours.random != theirs.random:
            return Finding(new.step, "loss", None, 0.0, what=what)
    if old.random != new.random:
        return Finding(new.step, "update", None, 0.0, what=what)
    return None


def _at(call: Call | None, finding: Finding) -> Finding:
    if call is None:
        return finding
    is_vague = call.name[-1].isdigit() or not call.source
    return finding._replace(
        where=call.name, source=", ".join(filter(None, [call.kind * is_vague, call.source]))
    )


@dataclass
class _Comparison:
    """Goes through a step in order. Each method yields one stage's differences, and only the first is used."""

    old: Trace
    new: Trace
    tolerance: Tolerance
    shift: Finding | None

    def _found(self, stage: str, where: str | None, size: float, what: str) -> Finding:
        return Finding(self.new.step, stage, where, size, what=what)

    def findings(self) -> Iterator[Finding]:
        buffers = differing_weights(self.old.buffers, self.new.buffers)
        for number, (ours, theirs) in enumerate(zip(self.old.passes, self.new.passes, strict=False)):
            alignment = Alignment(ours.calls, theirs.calls)
            loss, gradients = _loss_distance(ours, theirs), self._distances(ours.gradients, theirs.gradients)
            # Rounding often leaves the loss with the same bits, and shows only in the gradients.
            effect = loss if self.tolerance.least else max([loss, *gradients.values()])
            of_batch = () if number else self._batch()
            # Batch norm hides the data's scale from the loss, but not from its own buffers.
            effect_of_batch = max([effect, *buffers.values()])
            yield from (found for found in of_batch if effect_of_batch > self._harmless_effect(found.size))
            yield from self._modules(alignment, "forward", effect)
            yield from self._in_16_bits("forward")
            if self.tolerance.counts(loss, "loss"):
                yield self._loss(ours, theirs, loss)
            yield from self._gradients(
                alignment, gradients, ours.gradients.keys() ^ theirs.gradients.keys(), loss
            )
            yield from self._update(ours, theirs)
        if (before := len(self.old.passes)) != (now := len(self.new.passes)):
            yield self._found(
                "update", None, 1.0, f"The step took the gradients {before} times, and now {now}."
            )
        yield from self._in_16_bits("update")
        for name, size in self.tolerance.counting(buffers, "init").items():
            what = f"It leaves {'that' if name else 'a'} buffer different by {figure(size)}."
            yield self._found("forward", name or None, size, what)
        yield from self._logged()
        yield from self._in_16_bits("validation")

    def _in_16_bits(self, stage: str) -> Iterator[Finding]:
        before, now = self.old.in_16_bits.get(stage), self.new.in_16_bits.get(stage)
        if not (before and now) and (place := before or now):
            (where, line), what = place, f"It {'now' if now else 'no longer'} computes in 16 bits."
            yield self._found(stage, where, _ROUNDING_OF_16_BITS, what)._replace(source=line)

    def _batch(self) -> Iterator[Finding]:
        old, new = self.old, self.new
        size = distance_of_lists(old.batch, new.batch)
        if old.samples != new.samples and (size or not new.batch):
            pairs = enumerate(zip(old.samples, new.samples, strict=False))
            if (row := next((row for row, (ours, theirs) in pairs if ours != theirs), None)) is None:
                yield self._found(
                    "batch", None, 1.0, f"It had {len(old.samples)} samples, and has {len(new.samples)}."
                )
            else:
                what = f"The order differs: row {row} held sample {old.samples[row]}."
                yield self._found("batch", f"sample {new.samples[row]}", max(size, _MOST), what)
        elif size > self.tolerance.limit("batch") if new.was_lent else self.tolerance.counts(size, "batch"):
            differing = self._differing_samples(size)
            others = f", as do {len(differing) - 1} more of its {len(new.samples)}" if differing[1:] else ""
            what = f"That sample differs{others}. " if differing else ""
            where = f"sample {differing[0]}" if differing else None
            yield self._found("batch", where, size, f"{what}The batch differs by {figure(size)}.")

    def _differing_samples(self, size: float) -> list[int]:
        old, new = self.old.rows, self.new.rows
        if not old or not new or len(old[0]) != len(new[0]):
            return []
        scales = [math.hypot(*column) / math.sqrt(len(old)) or 1.0 for column in zip(*old, strict=True)]
        return [
            sample
            for sample, ours, theirs in zip(self.new.samples, old, new, strict=True)
            if any(
                abs(a - b) > size * scale / _GROWTH for a, b, scale in zip(ours, theirs, scales, strict=True)
            )
        ]

    def _harmless_effect(self, size: float) -> float:
        """Returns the largest effect that a difference can have, and still be only another way to the same values."""
        if self.tolerance.least:
            return self.tolerance.noise
        # Where every bit counts, a large difference that leaves only rounding behind is not that rounding's cause.
        return size / _SHRINKING if size > _MOST else 0.0

    def _first_event(self, alignment: Alignment, stage: str, effect: float = math.inf) -> Event | None:
        for event in alignment.events:
            if self.tolerance.counts(size := event.size, stage):
                harmless = self._harmless_effect(size)
                if effect > harmless and not alignment.is_made_up_for(event, harmless):
                    return event
        return None

    def _modules(self, alignment: Alignment, stage: str, effect: float = math.inf) -> Iterator[Finding]:
        if not (event := self._first_event(alignment, "forward", effect)):
            return
        if alignment.draws_shifted_numbers(event) and (shift := self.shift or find_shift(self.old, self.new)):
            shown = f"At step {self.new.step}, {event.new.name} then differs by {figure(event.size)}."
            yield shift._replace(size=event.size, what=f"{shift.what} {shown}")
            return
        blame = alignment.blame(event)
        yield _at(blame.call, self._found(stage, None, event.size, _in_words(blame, event)))

    def _loss(self, ours: Pass, theirs: Pass, size: float) -> Finding:
        values = (ours.loss, theirs.loss) if ours.loss != theirs.loss else (ours.objective, theirs.objective)
        told = _against(*values, size)
        before = (
            "Every module returns the same, and the loss"
            if theirs.calls
            else "The batch is the same, and the loss"
        )
        if ours.random != theirs.random and self.shift:
            return self.shift._replace(
                size=size, what=f"{self.shift.what} At step {self.new.step}, the loss {told}."
            )
        return self._found("loss", None, size, f"{before} {told}.")

    def _distances(
        self, ours: Mapping[str, Summary], theirs: Mapping[str, Summary], *, least: float = 0.0
    ) -> dict[str, float]:
        least = max(least, _SMALL_SHARE * pooled(ours.values()).norm)
        return {name: distance(*pair, least) for name, pair in pair_up(ours, theirs).items()}

    def _gradients(
        self, forward: Alignment, sizes: dict[str, float], one_sided: set[str], loss: float
    ) -> Iterator[Finding]:
        if not (differing := self.tolerance.counting(sizes, "gradient")):
            return
        name, size = [*differing.items()][-1]  # The backward pass reaches the last layer first.
        has_moved = loss > self.tolerance.quiet
        what = f"The loss differs by only {figure(loss)}, but" if has_moved else "The loss is the same, and"
        what += f" the gradient of {name} differs by {figure(size)}" + _and_others(len(differing) - 1)
        what += " Only one side has a gradient under that name." * (name in one_sided)
        backward = forward.backwards()
        if not (event := self._first_event(backward, "gradient")):
            yield self._found("gradient", name, size, what)
        elif (blame := backward.blame(event)).call:
            yield _at(
                blame.call,
                self._found("gradient", None, size, f"{what} It begins in that module's own code."),
            )
        else:
            # A change may barely move the loss, as smoothing does near chance, and rounding may not move it at all.
            stage, where = ("loss", None) if has_moved or not self.tolerance.least else ("gradient", name)
            yield self._found(stage, where, size, f"{what} It begins in the loss's own code.")

    def _update(self, ours: Pass, theirs: Pass) -> Iterator[Finding]:
        # An update is a difference of weights, and so no more exact than they are.
        least = 1e3 * self.tolerance.quiet * pooled(ours.weights.values()).norm
        # A parameter whose gradient is only rounding is no fair test, but the other side may have it fused in.
        without_noise = (_without_noise(traced.updates, traced, self.tolerance) for traced in (ours, theirs))
        readings = (ours.updates, theirs.updates), without_noise
        sizes = min(
            (self._distances(*updates, least=least) for updates in readings),
            key=lambda sizes: max(sizes.values(), default=0.0),
        )
        differing = self.tolerance.counting(sizes, "update")
        for key in ours.rates.keys() & theirs.rates.keys() if any(sizes.values()) else ():
            before, now = ours.rates[key], theirs.rates[key]
            if (size := distance_of_numbers(before, now)) > min(self.tolerance.least, _LEAST_CHANGE):
                whose = "" if key == "main" else f" of {key}"
                what = (
                    f"The gradients are the same, and the learning rate{whose} is {now!r} against {before!r}."
                )
                yield self._found("update", next(filter(sizes.get, sizes)) or None, size, what)
        if differing:
            name, size = next(iter(differing.items()))
            what = (
                f"The gradients and the learning rate are the same, and its update differs by {figure(size)}"
            )
            yield self._found("update", name or None, size, what + _and_others(len(differing) - 1))

    def _logged(self) -> Iterator[Finding]:
        old, new = self.old.logged, self.new.logged
        alignment = Alignment(self.old.validation, self.new.validation)
        # A score may move far less than the module that has changed. Once float32's rounding has gone through an
        # update, though, the modules differ too much to tell. This looks first, before any score has been let pass.
        can_tell = self.tolerance.quiet <= QUIET or not self.tolerance.passed
        effect = distance_of_scores(self.old, self.new)
        faint = list(self._modules(alignment, "validation", effect)) if can_tell else []
        for tag in sorted(old, key=lambda tag: stage_of(tag) == "validation"):
            size = distance_of_numbers(old[tag], new.get(tag, math.nan), 1e-3)
            if self.tolerance.counts(size, "logged"):
                if stage_of(tag) == "validation":
                    yield from self._modules(alignment, "validation")
                told = _against(old[tag], new[tag], size) if tag in new else "is no longer logged"
                yield self._found(stage_of(tag), tag, size, f"Training shows no change, and {tag} {told}.")
        yield from faint


def distance_of_scores(old: Trace, new: Trace) -> float:
    """Returns the largest relative difference between what two sides' validations have logged."""
    tags = (tag for tag in old.logged.keys() & new.logged.keys() if stage_of(tag) == "validation")
    return max((distance_of_numbers(old.logged[tag], new.logged[tag], 1e-3) for tag in tags), default=0.0)


def stage_of(tag: str) -> str:
    """Returns the stage that a logged value comes from."""
    if tag.startswith(("val", "test/", "best/")):
        return "validation"
    if tag.endswith("grad_norm"):
        return "gradient"
    return "loss" if tag.startswith("train/") and not tag.startswith("train/lr") else "update"


def _loss_distance(ours: Pass, theirs: Pass) -> float:
    pairs = (ours.loss, theirs.loss), (ours.objective, theirs.objective)
    is_alike = [part.shape for part in ours.sample_losses] == [part.shape for part in theirs.sample_losses]
    by_sample = zip(ours.sample_losses, theirs.sample_losses, strict=True) if is_alike else ()
    return max(
        [
            *(distance_of_numbers(*pair, 1e-3) for pair in pairs),
            *(distance(*pair, 1e-3) for pair in by_sample),
        ]
    )


def _in_words(blame: Blame, event: Event) -> str:
    size, whose = figure(event.size), "Its own code" if blame.call else "The task's code"
    has_shifted = event.random(event.old) != event.random(event.new)
    shift = " One side has drawn more random numbers by then, which shifts the later ones." * has_shifted
    if blame.how == "output":
        return f"Its input is the same, and its output differs by {size}.{shift}"
    if blame.how == "before" and event.has_other_arguments:
        return f"{whose} passes {event.new.name} {'more' if len(event.new.inputs) > len(event.old.inputs) else 'fewer'} tensors."
    if blame.how == "before":
        return f"{whose} passes {event.new.name} an input that differs by {size}.{shift}"
    place = f"the {'output' if event.is_leaving else 'input'} of {event.new.name}"
    has = "is new" if blame.how == "added" else "is no longer called"
    return f"That module {has}, and {place} differs by {size}."
