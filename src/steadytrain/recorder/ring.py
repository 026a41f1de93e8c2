"""Keeps recent states in host memory. Runs are exact, so a few states are enough to reach any recent step."""

import logging

from steadytrain.contracts import Recording, State
from steadytrain.hardware.processes import Processes
from steadytrain.state.copying import bytes_to_copy, host_copy

log = logging.getLogger(__name__)

_NONE_KEPT = "The recorder keeps none, so a replay will start from the last checkpoint before its incident."
_KEPT_ANYWAY = "action=rollback cannot do without, so the recorder keeps the one or two that it needs."


class Ring:
    """Holds states by step, within the recorder's `capacity` and `max_megabytes`."""

    def __init__(self, settings: Recording, processes: Processes) -> None:
        self._settings, self._processes = settings, processes
        self.states: dict[int, State] = {}
        self._state_bytes, self._has_warned = 1, False

    @property
    def bytes(self) -> int:
        """About how much memory the states take."""
        return len(self.states) * self._state_bytes

    @property
    def budget(self) -> int:
        """How many states fit into `max_megabytes`."""
        return int(self._settings.max_megabytes * 2**20 / self._state_bytes)

    def copy(self, state: State) -> State | None:
        """Returns a host copy, or None if the state is too large and no rollback needs it. All processes call it."""
        # Shards differ in size, and all processes must keep the same steps.
        self._state_bytes = max(1, *self._processes.gather(bytes_to_copy(state)))
        is_needed = self._settings.action == "rollback"
        if not (self.budget or self._has_warned):
            self._has_warned = True
            log.warning(
                "A state takes %.3g MB, which is over policy.spike.max_megabytes=%g. %s",
                self._state_bytes / 2**20,
                self._settings.max_megabytes,
                _KEPT_ANYWAY if is_needed else _NONE_KEPT,
            )
        if self.budget or is_needed:
            return host_copy(state)
        self.states.clear()  # these fitted only because the optimizer had no state yet
        return None

    def add(self, step: int, copy: State) -> None:
        """Keeps a copy, and drops the oldest states that no longer fit, but never the newest or the anchor."""
        self.states[step] = copy
        needed = (self.anchor(step), step)
        spare = [kept for kept in self.states if kept not in needed]
        for kept in spare[: max(0, len(self.states) - min(self._settings.capacity, self.budget))]:
            del self.states[kept]

    def anchor(self, step: int) -> int | None:
        """Returns the step of the oldest state that a rollback after `step` could need. Checkpoints carry it too."""
        if self._settings.action != "rollback" or not self.states:
            return None
        return self._latest(step - self._settings.lookback)

    def rewind(self, at_most: int) -> int:
        """Forgets the states after this step, and returns the step of the latest that is left."""
        latest = self._latest(at_most)
        self.states = {step: state for step, state in self.states.items() if step <= latest}
        return latest

    def _latest(self, at_most: int) -> int:
        return max((step for step in self.states if step <= at_most), default=min(self.states))
