"""Policies that end a run early."""

import math
import time
from dataclasses import dataclass

import psutil

from steadytrain.contracts import (
    EpochFinished,
    Pause,
    Policy,
    Reply,
    RunStarted,
    Scalars,
    State,
    StepFinished,
    StepValidated,
    Stop,
    ValidationStarted,
)
from steadytrain.contracts.metrics import Improvement, Ranks
from steadytrain.contracts.settings import Count, Mode, NonNegative, Positive
from steadytrain.hardware.processes import torchrun_agent


@dataclass
class LossStop(Policy):
    """Stops when an epoch's mean train loss is not finite, or exceeds `max_ratio` times the lowest."""

    max_ratio: Positive = 3.0
    _lowest = math.inf

    def epoch_finished(self, event: EpochFinished) -> Reply:
        loss, lowest = event.metrics["train/loss"], self._lowest
        if not math.isfinite(loss):
            return Stop(f"loss_stop: the mean train loss is {loss}")
        self._lowest = min(lowest, loss)
        # For a positive loss this is max_ratio * lowest; a negative one gets the same margin.
        if math.isfinite(lowest) and loss > lowest + (self.max_ratio - 1) * abs(lowest):
            return Stop(f"loss_stop: the mean train loss rose to {loss:.5g} from {lowest:.5g}")
        return None

    def forget_scores(self) -> None:
        """Forgets the lowest loss, when later ones are not comparable with it."""
        self._lowest = math.inf

    def state_dict(self) -> State:
        return {"lowest": self._lowest}

    def load_state_dict(self, state: State) -> None:
        self._lowest = state["lowest"]


@dataclass
class EarlyStop(Policy, Ranks):
    """Stops after `patience` validations in a row that did not improve the metric by over `min_delta`."""

    metric: str = "val/loss"
    mode: Mode | None = None
    patience: Count = 5
    min_delta: NonNegative = 0.0

    def __post_init__(self) -> None:
        self.watches = self.metric
        self._improvement = Improvement(rtol=math.inf, atol=self.min_delta)

    def step_validated(self, event: StepValidated) -> Reply:
        return self._stop_if_stalled(event.metrics, "validations")

    def epoch_finished(self, event: EpochFinished) -> Reply:
        return self._stop_if_stalled(event.metrics, "epochs")

    def _stop_if_stalled(self, metrics: Scalars, unit: str) -> Reply:
        if self._improvement.stalls(self.metric, self.mode, metrics, self.patience - 1):
            return Stop(f"early_stop: {self.metric} has not improved for {self.patience} {unit}")
        return None

    def forget_scores(self) -> None:
        """Forgets the best score, when later ones are not comparable with it."""
        self._improvement.forget()

    def state_dict(self) -> State:
        return self._improvement.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._improvement.load_state_dict(state)


@dataclass
class TimeLimit(Policy):
    """Saves and pauses the run before `minutes` are over.

    The clock starts with the process, or with torchrun, as a cluster's does.
    """

    minutes: Positive
    margin_minutes: NonNegative = 0.0  # left for saving

    # Each process has its own clock.
    untracked = ("_deadline", "_mark", "_validation_seconds", "_step_seconds")

    def __post_init__(self) -> None:
        self._start_clock((torchrun_agent() or psutil.Process()).create_time())
        self._mark: float | None = None
        self._validation_seconds = self._step_seconds = 0.0

    def run_started(self, event: RunStarted) -> None:
        if event.clock_start:
            self._start_clock(event.clock_start)

    def _start_clock(self, start: float) -> None:
        self._deadline = time.monotonic() - (time.time() - start) + 60 * (self.minutes - self.margin_minutes)

    def _leave_unless_time_for(self, seconds: float) -> Reply:
        late = time.monotonic() + seconds >= self._deadline
        return Pause(f"time_limit: {self.minutes:g} minutes are nearly over") if late else None

    def step_finished(self, event: StepFinished) -> Reply:
        now = time.monotonic()
        self._step_seconds, self._mark = now - (self._mark or now), now
        return self._leave_unless_time_for(self._step_seconds)

    def validation_started(self, event: ValidationStarted) -> Reply:
        return self._leave_unless_time_for(self._validation_seconds)

    def epoch_finished(self, event: EpochFinished) -> None:
        self._validation_seconds, self._mark = event.timing["time/validation"], None
