"""The flight recorder: a ring of recent states, incidents, and what is done about an alarm."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from steadytrain.contracts import Alarm, Batch, Recording, State
from steadytrain.engine.learner import Measured
from steadytrain.engine.parallel import Parallel
from steadytrain.runs.incidents import Incidents, StepLine
from steadytrain.runs.snapshots import Copier, snapshot
from steadytrain.tensors import tensors_in

log = logging.getLogger(__name__)

Verdict = Literal["record", "skip", "rollback", "stop", "diverge"]
_HISTORY_STEPS = 200


@dataclass
class Ledger:
    """What a rollback must not rewind."""

    rollbacks: list[list[int]] = field(default_factory=list)  # the first and last skipped step of each
    lr_factors: list[float] = field(default_factory=list)  # each in force from its rollback's first step

    def skips(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.rollbacks)

    def lr_scale(self, step: int) -> float:
        return math.prod(
            factor
            for (first, _), factor in zip(self.rollbacks, self.lr_factors, strict=True)
            if step >= first
        )


def sample_losses(batches: Sequence[Batch], measured: Measured) -> list[tuple[int, float]]:
    """This process's (sample, summed loss) pairs, where the task gives a loss per sample."""
    return [
        pair
        for batch, output in zip(batches, measured.outputs, strict=True)
        if not batch.filler and output.loss.shape == (len(batch.samples),)
        for pair in zip(batch.samples, output.loss.tolist(), strict=True)
    ]


def worst_first(pairs: Sequence[tuple[Any, float]]) -> list[tuple[Any, float]]:
    return sorted(pairs, key=lambda pair: -pair[1] if math.isfinite(pair[1]) else -math.inf)


class Recorder:
    def __init__(self, settings: Recording, parallel: Parallel, incidents: Incidents | None) -> None:
        self.settings, self._parallel, self.incidents = settings, parallel, incidents
        self.ring: dict[int, State] = {}
        self.history: deque[StepLine] = deque(maxlen=_HISTORY_STEPS)
        self._state_bytes = 1
        self._last_alarm: int | None = None
        self._skipped_in_a_row = 0
        self._incident: int | None = None  # the one that is still being recorded
        self._room = 0  # for how many steps it takes states

    @property
    def bytes(self) -> int:
        return len(self.ring) * self._state_bytes

    @property
    def _budget(self) -> int:
        return int(self.settings.max_megabytes * 2**20 / self._state_bytes)

    def wants_state(self, step: int) -> bool:
        return step % self.settings.every == 0 or self._incident is not None

    def keep(self, step: int, state: State, first: bool = False) -> None:
        """`first` marks the state that this process starts from."""
        copier = Copier()
        state = copier.copy(state)
        # Shards differ in size, and all processes must keep the same steps.
        self._state_bytes = max(1, *self._parallel.processes.gather(copier.bytes))
        if self._incident is not None and self.incidents:
            if self._incident <= step < self._incident + self._room:
                self.incidents.add_state(self._incident, step, state)
            if step >= self._incident + self.settings.after - 1:
                self.close_incident()
        if first or step % self.settings.every == 0:
            self.ring[step] = state
            anchor = self.anchor(step)
            spare = [kept for kept in self.ring if kept not in (anchor, step)]
            for kept in spare[: max(0, len(self.ring) - min(self.settings.capacity, self._budget))]:
                del self.ring[kept]

    def anchor(self, step: int) -> int | None:
        """The oldest state that a rollback after `step` could need. Checkpoints carry it too."""
        if self.settings.action != "rollback" or not self.ring:
            return None
        return self.latest_state(step - self.settings.lookback)

    def latest_state(self, at_most: int) -> int:
        return max((kept for kept in self.ring if kept <= at_most), default=min(self.ring))

    def judge(
        self, step: int, alarms: Sequence[Alarm], sound: bool, updated: bool, ledger: Ledger
    ) -> tuple[Verdict, str]:
        reason = "; ".join(sorted({alarm.reason for alarm in alarms}))
        action: Any = self.settings.action
        if action == "skip" and updated:
            action = "record"
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if self._last_alarm == step - 1 else 1
        if action == "record" and not sound:
            return "diverge", reason
        if action == "skip" and self._skipped_in_a_row > self.settings.max_skips:
            return "diverge", f"{reason}, after {self.settings.max_skips} skipped steps in a row"
        if action == "rollback" and len(ledger.rollbacks) >= self.settings.max_rollbacks:
            return "diverge", f"{reason}, after {self.settings.max_rollbacks} rollbacks"
        return action, reason

    def record(self, report: dict[str, Any], batches: Sequence[Batch], measured: Measured) -> None:
        """Opens an incident, unless this alarm belongs to the last one."""
        step = report["step"]
        same_event = self._last_alarm is not None and step - self._last_alarm <= max(1, self.settings.after)
        self._last_alarm = step
        if self.incidents is None or same_event:
            return
        if self.incidents.count_besides(step) >= self.settings.max_incidents:
            log.warning(
                "Step %d: %s (action: %s). No incident is kept: max_incidents is reached.",
                step,
                report["reason"],
                report["action"],
            )
            return
        real = [batch for batch in batches if not batch.filler]
        mine = (
            [int(sample) for batch in real for sample in batch.samples],
            sample_losses(batches, measured),
            [line for batch in real for line in self._describe(batch)],
            [snapshot(batch.data) for batch in real if tensors_in(batch.data)],
        )
        samples, losses, text, data = (
            [item for part in parts for item in part]
            for parts in zip(*self._parallel.processes.gather(mine), strict=True)
        )
        highest = [{"sample": int(sample), "loss": loss} for sample, loss in worst_first(losses)[:5]]
        states = dict(list(self.ring.items())[-max(1, self._budget) :])
        lines = [line for line in self.history if line.step < step] + [
            StepLine(step, measured.loss, None, measured.grad_norm)
        ]
        self.incidents.open(
            {**report, "samples": samples, "highest_losses": highest}, states, data, "".join(text), lines
        )
        self._incident, self._room = step, min(self.settings.after, self._budget - len(states))
        log.warning(
            "Step %d: %s (action: %s). To diagnose it: replay=%s",
            step,
            report["reason"],
            report["action"],
            self.incidents.path(step),
        )

    def _describe(self, batch: Batch) -> list[str]:
        texts = self._parallel.task.describe(batch.data) or [""] * len(batch.samples)
        return [
            f"{sample}\t{text!r}\n" if text else f"{sample}\n"
            for sample, text in zip(batch.samples, texts, strict=True)
        ]

    def close_incident(self) -> None:
        if (
            self._incident is not None
            and self.incidents
            and self.history
            and self.history[0].step <= self._incident <= self.history[-1].step
        ):
            self.incidents.close(self._incident, self.history)
        self._incident = None

    def roll_back(self, step: int, ledger: Ledger) -> int:
        """Enters the rollback in the ledger, and returns the step of the state to load.

        Steps from that state up to the skipped ones come out as before, so the result does not depend
        on which states the ring happens to hold, and a kill cannot change it.
        """
        floor = ledger.rollbacks[-1][0] if ledger.rollbacks else 1
        first = min(step, max(step - self.settings.lookback, floor, min(self.ring) + 1))
        ledger.rollbacks.append([first, step])
        ledger.lr_factors.append(self.settings.lr_factor)
        target = self.latest_state(first - 1)
        self.ring = {kept: state for kept, state in self.ring.items() if kept <= target}
        self.history = deque((line for line in self.history if line.step <= target), _HISTORY_STEPS)
        log.warning("Rolling back to step %d; steps %d to %d will be skipped.", target, first, step)
        return target

    def state_dict(self) -> State:
        return {
            "last_alarm": self._last_alarm,
            "skipped_in_a_row": self._skipped_in_a_row,
            "incident": self._incident,
            "room": self._room,
        }

    def load_state_dict(self, state: State) -> None:
        self._last_alarm, self._skipped_in_a_row = state["last_alarm"], state["skipped_in_a_row"]
        self._incident, self._room = state["incident"], state["room"]
