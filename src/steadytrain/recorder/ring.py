"""Recent states in host memory. Runs are exact, so a few are enough to reach any step."""

from steadytrain.contracts import Recording, State
from steadytrain.processes import Processes
from steadytrain.runs.snapshots import Copier


class Ring:
    """States by step, within the recorder's `capacity` and `max_megabytes`."""

    def __init__(self, settings: Recording, processes: Processes) -> None:
        self._settings, self._processes = settings, processes
        self.states: dict[int, State] = {}
        self._state_bytes = 1

    @property
    def bytes(self) -> int:
        return len(self.states) * self._state_bytes

    @property
    def budget(self) -> int:
        """How many states fit into `max_megabytes`."""
        return int(self._settings.max_megabytes * 2**20 / self._state_bytes)

    def copy(self, state: State) -> State:
        copier = Copier()
        state = copier.copy(state)
        # Shards differ in size, and all processes must keep the same steps.
        self._state_bytes = max(1, *self._processes.gather(copier.bytes))
        return state

    def add(self, step: int, copy: State) -> None:
        self.states[step] = copy
        needed = (self.anchor(step), step)
        spare = [kept for kept in self.states if kept not in needed]
        for kept in spare[: max(0, len(self.states) - min(self._settings.capacity, self.budget))]:
            del self.states[kept]

    def anchor(self, step: int) -> int | None:
        """The oldest state that a rollback after `step` could need. Checkpoints carry it too."""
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
