"""Drives two sides through a run's steps together, to the first difference, and past rounding to the first change."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.errors import UsageError
from steadytrain.reproduce.locate.parting import (
    QUIET,
    STAGES,
    Answer,
    Finding,
    Tolerance,
    compare,
    compare_first_weights,
    distance_of_scores,
    drift_between,
    find_shift,
    shift_before,
)
from steadytrain.reproduce.locate.side import Side, SideError, open_side
from steadytrain.reproduce.locate.summaries import distance_of_lists
from steadytrain.reproduce.locate.tracing import Trace
from steadytrain.reproduce.rerun import Order
from steadytrain.runs.record import Start

log = logging.getLogger(__name__)

_MOST_STEPS_AT_ONCE = 32
_SECONDS_BETWEEN_LINES = 15.0

_Step = list[tuple[Trace, Trace]]  # the old and the new side's trace, for each process


class Origin(NamedTuple):
    """What a side is built from."""

    order: Order  # whose `start` is the checkpoint's step, and whose `end` is the last to compare
    start: Start
    checkpoint: Path | None
    is_followed: bool = False  # by another stretch of the run


@dataclass
class Located:
    """What a search has found."""

    rounding: Finding | None = None
    change: Finding | None = None
    reached: int = 0  # After rounding, there is no change up to this step.
    notes: list[str] = field(default_factory=list)
    in_float64: bool = True
    # Each side's, once the search has reached the end of a stretch that is not the run's last
    checkpoints: Sequence[Path] = ()
    # What the old side logs at the step by which they were known to differ
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def finding(self) -> Finding | None:
        """The one that matters most."""
        return self.change or (self.rounding and self.rounding._replace(is_unproven=not self.in_float64))

    def as_answer(self, last_step: int, preface: str = "") -> Answer:
        """Returns the answer for a run that ends at this step."""
        is_only_rounding = not self.change and self.in_float64 and self.reached >= last_step
        return Answer(f"{preface}{self}", self.finding, is_only_rounding)

    def __str__(self) -> str:
        lines = [str(self.finding)]
        if (
            (rounding := self.rounding)
            and self.change
            and rounding.moment <= self.change.moment
            and rounding[:3] != self.change[:3]
        ):
            place = STAGES[rounding.stage] + (f", at {rounding.where}" if rounding.where else "")
            lines.append(
                f"Before that they differ only in rounding, from step {rounding.step} on, in {place}."
            )
        elif rounding and not self.change and self.reached >= rounding.step:
            shown = "nothing but rounding" if self.in_float64 else "no large difference"
            lines.append(f"Compared from a common state, they show {shown} up to step {self.reached}.")
        return "\n".join([*lines, *self.notes])


def locate(old: Origin, new: Origin, differing_step: int) -> Located:
    """Finds where two sides part, which is known to be by `differing_step`. After rounding, it goes on to their end."""
    with _searching(old, new) as search:
        first = search.first_difference(differing_step)
        if first is None or first.finding.kind == "change":
            return Located(change=first and first.finding)
        found = Located(first.finding, reached=first.step - 1)
        if changed := search.old.changed_data:  # Both sides would read the new data, and agree.
            raise UsageError(
                f"The edit rounds otherwise at step {first.step}, but {changed} has changed too."
            )
        found.logged = search.logged_by_old(differing_step, back_to=found.reached)
        try:
            search.use_float64(found.reached)
            search.go_on(found, old)
            return found
        except SideError as error:
            found.in_float64 = False
            found.notes.append(f"The steps cannot be taken in float64: {str(error).splitlines()[0]}")
    go_on(old, new, found)
    return found


def go_on(old: Origin, new: Origin, found: Located) -> None:
    """Continues, with new sides, a search that has found only rounding."""
    with _searching(old, new, found.in_float64) as search:
        search.go_on(found, old)


@contextmanager
def _searching(old: Origin, new: Origin, in_float64: bool = False) -> Iterator["_Search"]:
    with ExitStack() as workers:
        sides = [
            workers.enter_context(open_side(order, start, checkpoint))
            for order, start, checkpoint, _ in (old, new)
        ]
        yield _Search(sides, old.order.start, in_float64)


class _First(NamedTuple):
    """The first difference in any bit."""

    finding: Finding
    step: int  # the first that is not the same


class _Search:
    """Two sides that have been built at the same step."""

    def __init__(self, sides: Sequence[Side], start: int, in_float64: bool) -> None:
        self._sides, self._start = sides, start
        built = self._both("build", in_float64)
        self.old, self.new = (side[0] for side in built)
        self._told_at = time.monotonic()
        self.epsilon = max(self.old.epsilon, self.new.epsilon)
        has_shifted = any(ours.random != theirs.random for ours, theirs in zip(*built, strict=True))
        self._shift = shift_before(start) if has_shifted else None

    def _both(self, method: str, *arguments: Any) -> list[Any]:
        for side in self._sides:
            side.ask(method, *arguments)
        return _answers(self._sides)

    def _one(self, index: int, method: str, *arguments: Any) -> Any:
        self._sides[index].ask(method, *arguments)
        return _answers([self._sides[index]])[0]

    def _trace(self, first: int, last: int, in_detail: bool, lends: bool = False) -> list[_Step]:
        """Traces steps on both sides. With `lends`, batches that only round otherwise are made the same."""

        def by_step() -> list[_Step]:
            by_process = (zip(ours, theirs, strict=False) for ours, theirs in zip(old, new, strict=True))
            return list(map(list, zip(*by_process, strict=False)))

        if time.monotonic() - self._told_at > _SECONDS_BETWEEN_LINES:
            self._told_at = time.monotonic()
            log.info(
                "Comparing step %d. %s",
                first,
                "So far they differ only in rounding." if lends else "So far they agree.",
            )
        old, new = self._both("trace", first, last, in_detail)
        if lends and any(
            distance_of_lists(ours.batch, theirs.batch) for step in by_step() for ours, theirs in step
        ):
            new = self._one(1, "trace", first, last, in_detail, self._one(0, "batches"))
        return by_step()

    def _compare(self, step: _Step, tolerance: Tolerance) -> Finding | None:
        findings = (compare(*pair, Tolerance(tolerance.least, tolerance.quiet), self._shift) for pair in step)
        return min(filter(None, findings), key=lambda finding: finding.moment, default=None)

    def _is_worth_a_look(self, step: _Step, tolerance: Tolerance) -> bool:
        has_shifted = not self._shift and any(ours.random != theirs.random for ours, theirs in step)
        scores_differ = any(distance_of_scores(*pair) > tolerance.quiet for pair in step)
        return has_shifted or scores_differ or self._compare(step, tolerance) is not None

    def _look_at(self, number: int, lends: bool = False) -> _Step:
        (step,) = self._trace(number, number, True, lends)
        self._shift = self._shift or next(filter(None, (find_shift(*pair) for pair in step)), None)
        return step

    def first_difference(self, last: int) -> _First | None:
        """Returns the first difference in any bit. Its kind is "change" only if it is too large to be rounding."""
        exact, coarse = Tolerance.exact(), Tolerance.by_size(self.epsilon)
        weights = self.old.weights, self.new.weights
        if finding := compare_first_weights(*weights, exact, self._start):
            change = compare_first_weights(*weights, Tolerance.of_float64(), self._start)
            return _First(change or finding._replace(kind="rounding"), self._start + 1)
        number, count = self._start + 1, 1
        while number <= last:
            steps = self._trace(number, min(number + count - 1, last), False)
            if not (brief := next((step for step in steps if self._is_worth_a_look(step, exact)), None)):
                if any(trace.is_last for trace in steps[-1][0]):
                    return None
                number, count = number + len(steps), min(2 * count, _MOST_STEPS_AT_ONCE)
                continue
            number = brief[0][1].step
            # A difference that follows from a global's state may not come again when the step is taken again.
            for step in self._look_at(number), brief:
                if finding := self._compare(step, exact):
                    return _First(self._compare(step, coarse) or finding._replace(kind="rounding"), number)
            number, count = number + 1, 1
        return None

    def logged_by_old(self, step: int, back_to: int) -> dict[str, float]:
        """Returns what the old side logs at a step, and leaves it able to go back."""
        return self._one(0, "logged_at", step, back_to)[0]

    def use_float64(self, step: int) -> None:
        """Has both sides go on in float64 from the end of this step."""
        self._both("use_float64", step)

    def go_on(self, found: Located, origin: Origin) -> None:
        """Compares the steps after `found.reached`, each from a common state, and notes in `found` what comes of it."""
        found.checkpoints, end = (), origin.order.end
        try:
            self._first_change(
                found, end, Tolerance.of_float64() if found.in_float64 else Tolerance.by_size(self.epsilon)
            )
        except KeyboardInterrupt:
            if not found.rounding or found.reached < found.rounding.step:
                raise
            found.notes.append("It was interrupted there.")
        if origin.is_followed and found.reached == end and not found.change:
            found.checkpoints = [paths[0] for paths in self._both("save", end)]

    def _first_change(self, found: Located, end: int, tolerance: Tolerance) -> None:
        # Brief traces lack the modules, so they can only show that a step has nothing but rounding.
        screen, count = Tolerance(tolerance.quiet, tolerance.quiet), 1
        while (first := found.reached + 1) <= end:
            self._one(1, "adopt", first - 1, self._one(0, "values", first - 1))
            for step in self._trace(first, min(first + count - 1, end), False, lends=True):
                number, drift = step[0][1].step, max(drift_between(*pair, tolerance) for pair in step)
                if drift > 10 * QUIET and number == first:
                    found.notes.append(
                        "From there on their weights drift apart, and cannot be made the same again."
                    )
                    return
                if drift > 10 * QUIET or self._is_worth_a_look(step, screen):
                    count = 1
                    if number > first:  # It is taken again, from a state that has just been made common.
                        break
                    found.change = self._compare(self._look_at(number, lends=True), tolerance)
                    if found.change:
                        return
                    found.reached = number
                    break
                found.reached = number
            else:
                count = min(2 * count, _MOST_STEPS_AT_ONCE)
            if any(trace.is_last for trace in step[0]) and found.reached == number:
                return


def _answers(sides: Sequence[Side]) -> list[Any]:
    answers = [side.answer() for side in sides]
    for answer in answers:
        if isinstance(answer, SideError):
            raise answer
    return answers
