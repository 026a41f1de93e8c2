"""Lines up two sides' calls of modules, and finds the innermost module at which their values part.

Names cannot be relied on, since an edit may rename, wrap, insert, split or fuse modules. So calls are paired by their
values first, and a module that only one side has is blamed only if what it returns is where they part.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from steadytrain.reproduce.locate.summaries import Summary, distance, distance_of_lists
from steadytrain.reproduce.locate.tracing import Call


class Event(NamedTuple):
    """Both sides' entering a module, or leaving it."""

    old: Call
    new: Call
    is_leaving: bool
    is_forward: bool

    @property
    def size(self) -> float:
        """How far apart the outputs are, or on entering, the inputs."""
        old, new = self.values(self.old), self.values(self.new)
        if self.has_other_arguments:
            return 1.0
        if [value.shape for value in old] == [value.shape for value in new]:  # Two may have been swapped.
            return max(map(distance, old, new), default=0.0)
        return distance_of_lists(old, new)

    @property
    def has_other_arguments(self) -> bool:
        """Whether one side passes the module more tensors, such as a mask."""
        return self.is_forward and not self.is_leaving and len(self.old.inputs) != len(self.new.inputs)

    def values(self, call: Call) -> list[Summary]:
        """Returns what one side passes on at this moment."""
        return call.outputs if self.is_leaving else call.inputs

    def time(self, call: Call) -> int:
        """Returns the number of this moment among one side's."""
        return call.left if self.is_leaving else call.entered

    def random(self, call: Call) -> int:
        """Returns the state of one side's random generators."""
        return call.random[self.is_leaving]


class Blame(NamedTuple):
    """The module in whose own code the values have parted. It is None for code outside the model."""

    call: Call | None
    how: str  # "output": on its way out; "before": on the way to the event's module; or it is "added" or "removed"


class Alignment:
    """Two sides' calls in one pass, paired."""

    def __init__(self, old: list[Call], new: list[Call], pairs: list[tuple[int, int]] | None = None) -> None:
        """`pairs` are given for a backward pass, which takes them from the forward one."""
        self._old, self._new = old, new
        self._pairs = _paired(old, new) if pairs is None else pairs
        events = [
            Event(old[ours], new[theirs], side, pairs is None)
            for ours, theirs in self._pairs
            for side in (False, True)
        ]
        self.events = sorted(events, key=lambda event: event.time(event.new))

    def backwards(self) -> "Alignment":
        """Returns the backward pass, in which a module takes its output's gradient and gives its input's."""

        def turned(call: Call) -> Call:
            taken, given = call.output_gradients, call.input_gradients
            return replace(call, entered=-call.left, left=-call.entered, inputs=taken, outputs=given)

        return Alignment(list(map(turned, self._old)), list(map(turned, self._new)), self._pairs)

    def is_made_up_for(self, event: Event, at_most: float) -> bool:
        """Returns whether a module around this moment returns the same on both sides, as when a factor has moved."""
        now = event.time(event.new)
        return any(
            other.is_leaving
            and other.new.entered <= now < other.new.left
            and other.old.outputs
            and other.new.outputs
            and other.size <= at_most
            for other in self.events
        )

    def blame(self, event: Event) -> Blame:
        """Returns the module whose code has run between the last moment that agreed and this one."""
        sides = ("added", self._new, attrgetter("new")), ("removed", self._old, attrgetter("old"))
        for how, calls, side_of in sides:
            call, paired = side_of(event), {id(side_of(other)) for other in self.events}
            since = max((other.time(side_of(other)) for other in self._before(event)), default=-math.inf)
            for alone in calls:
                is_between = since < alone.entered and alone.left < event.time(call)
                made = _checksums(alone.outputs) - _checksums(alone.inputs)
                if id(alone) not in paired and is_between and made & _checksums(event.values(call)):
                    return Blame(alone, how)
        if event.is_leaving:
            return Blame(event.new, "output")
        around = [call for call in self._new if call.entered < event.new.entered < call.left]
        return Blame(max(around, key=lambda call: call.entered, default=None), "before")

    def _before(self, event: Event) -> list[Event]:
        return [other for other in self.events if other.time(other.new) < event.time(event.new)]

    def draws_shifted_numbers(self, event: Event) -> bool:
        """Returns whether random numbers were drawn just before this moment, from generators that were out of step."""
        return any(
            last.random(last.old) != last.random(last.new) != event.random(event.new)
            for last in self._before(event)[-1:]
        )


def _checksums(summaries: list[Summary]) -> set[int]:
    return {summary.checksum for summary in summaries}


def _rough(summaries: list[Summary]) -> Hashable:
    """Returns a key that is nearly always equal for values that differ only in rounding."""
    return tuple(f"{summary.count} {summary.norm:.4e} {summary.projections[0]:.2e}" for summary in summaries)


def _shapes(call: Call) -> Hashable:
    return tuple(summary.shape for summary in call.outputs)


# From the surest sign that two calls are the same one to the weakest.
_KEYS: tuple[Callable[[Call], Hashable], ...] = (
    lambda call: (call.name, _rough(call.inputs), _rough(call.outputs)),
    lambda call: (call.kind, _rough(call.inputs), _rough(call.outputs)),
    lambda call: (call.name, call.kind, _rough(call.inputs), _shapes(call)),
    lambda call: (call.name, _rough(call.outputs)),
    lambda call: _rough(call.outputs) or id(call),
    lambda call: (call.kind, _rough(call.inputs), _shapes(call)),
    lambda call: (call.name, call.kind),
    lambda call: (call.kind, _shapes(call)),
    lambda call: (_rough(call.inputs), _shapes(call)),
    lambda call: call.name,
)


def _paired(old: list[Call], new: list[Call]) -> list[tuple[int, int]]:
    """Returns the indices of the calls that correspond. Those with an equal key are paired in their order."""
    ours, theirs, pairs = dict(enumerate(old)), dict(enumerate(new)), list[tuple[int, int]]()

    def matches(key: Callable[[Call], Hashable]) -> Iterator[tuple[int, int]]:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, call in ours.items():
            waiting[key(call)].append(index)
        return ((queue.popleft(), index) for index, call in theirs.items() if (queue := waiting[key(call)]))

    for key in _KEYS:
        for pair in list(matches(key)):
            del ours[pair[0]], theirs[pair[1]]
            pairs.append(pair)
    return pairs
