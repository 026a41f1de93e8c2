"""Policies: the events that they observe, and the requests that they answer with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from steadytrain.contracts.common import Scalars, State
from steadytrain.contracts.media import Values

# Events. Losses, norms and metrics are global: every process sees the same ones.


class RunStarted(NamedTuple):
    """Sent at every start of the process, resumes included."""

    step: int
    epoch: int
    total_steps: int | None
    total_epochs: int | None
    folder: Path
    device: torch.device
    is_main: bool  # only the main process should write files
    clock_start: float | None = None  # when `fit` was called, if the process is older than the run
    compiled: bool = False  # `trainer.compile` is on, so a hook on a module would change the compiled code


class EpochStarted(NamedTuple):
    """Sent before an epoch's first batch is fetched."""

    step: int  # steps finished so far
    epoch: int


class StepStarted(NamedTuple):
    """Sent once the step's batches are fetched, before its forward pass."""

    step: int
    epoch: int
    logged: bool = False  # `trainer.log_every` has it logged; an alarm may have any other step logged too


class GradientsReady(NamedTuple):
    """Sent while the update can still be dropped. `.grad` is of the mean loss; it is clipped and applied next."""

    step: int
    epoch: int
    loss: float
    grad_norm: float  # before clipping
    size: float  # the tokens or samples behind the loss
    overflow: bool  # the fp16 scaler's ordinary overflow
    optimizer: str = "main"  # sent before each update that a step makes
    parameters: Sequence[torch.Tensor] = ()  # those that this update moves; any other's `.grad` may be stale


class StepFinished(NamedTuple):
    """Sent after the update, made or dropped."""

    step: int
    epoch: int
    loss: float
    parts: Scalars
    lr: float
    updated: bool  # False if the update was dropped
    logged: bool  # scalars returned now reach the step axis
    recorder_bytes: int  # memory that the flight recorder holds


class StepValidated(NamedTuple):
    """Sent after each validation that `trainer.validate_every` asks for."""

    step: int
    epoch: int
    metrics: Scalars  # by tag: val/loss_step and so on


class ValidationStarted(NamedTuple):
    """Sent after an epoch's last step."""

    step: int
    epoch: int
    train_losses: Sequence[float]


class Evaluating(NamedTuple):
    """Sent at the end of each validation, even with no data for one. Gradients are off, and the seed is fixed."""

    step: int
    epoch: int
    model: Any  # in eval mode, with the weights that were scored
    task: Any
    by_step: bool  # `trainer.validate_every` has asked for it


class EpochFinished(NamedTuple):
    """Sent after the epoch's validation, before its line is logged."""

    step: int
    epoch: int
    train_losses: Sequence[float]
    metrics: Scalars  # by tag: train/*, val/*, policy/*, speed/*
    timing: Scalars  # time/*
    lr: float
    arrays: Mapping[str, Any]  # the validation's `Output.arrays`, if a policy has set `wants_arrays`
    recorder_bytes: int  # memory that the flight recorder holds


class RunFinished(NamedTuple):
    """Sent when the process leaves the loop for any reason, an error included."""

    step: int
    epoch: int
    status: str


# Requests


@dataclass(frozen=True)
class SkipUpdate:
    """Asks to drop the pending update. Return it from `gradients_ready`."""


@dataclass(frozen=True)
class Save:
    """Asks for a checkpoint after this step."""


@dataclass(frozen=True)
class Stop:
    """Asks the run to validate, save, test and end as `stopped`."""

    reason: str


@dataclass(frozen=True)
class Pause:
    """Asks the run to save and end as `interrupted`, with exit code 75."""

    reason: str


@dataclass(frozen=True)
class Alarm:
    """Asks the recorder to record an incident and act on it. Return it from `gradients_ready` or `step_finished`."""

    reason: str


Request = SkipUpdate | Save | Stop | Pause | Alarm
Reply = Request | Values | Iterable[Request | Values] | None


@dataclass(frozen=True)
class Recording:
    """The flight recorder's settings. conf/policy/spike.yaml explains the fields."""

    action: str
    capacity: int
    every: int
    after: int
    max_incidents: int
    max_megabytes: float
    lookback: int
    lr_factor: float
    max_rollbacks: int
    max_skips: int


Hook = TypeVar("Hook", bound=Callable[..., Any])


def ignores_gradients(hook: Hook) -> Hook:
    """Marks a `gradients_ready` that neither reads nor writes `.grad`, which spares the step a copy of it.

    Such a hook cannot count on the event's `parameters` either.
    """
    hook.ignores_gradients = True  # type: ignore[attr-defined]
    return hook


class Policy:
    """A callback. Each hook may answer with a request, a dict of scalars or media by tag, or a list of those."""

    watches: str | None = None  # a tag that it reads; checked at start-up
    wants_arrays = False
    is_stateless = False  # What it logs depends on no earlier step, so `inspect` may start it in mid-run.
    recording: Recording | None = None  # turns the flight recorder on

    def run_started(self, event: RunStarted) -> Reply:
        """Called at every start of the process, resumes included."""
        return None

    def epoch_started(self, event: EpochStarted) -> Reply:
        """Called before an epoch's first batch is fetched."""
        return None

    def step_started(self, event: StepStarted) -> Reply:
        """Called once the step's batches are fetched, before its forward pass."""
        return None

    def around_forward(self) -> AbstractContextManager[Any]:
        """Returns a context for the forward pass of each training batch, but not for a second pass of the same loss."""
        return nullcontext()

    def gradients_ready(self, event: GradientsReady) -> Reply:
        """Called before each update is clipped and applied, while `SkipUpdate` can still drop it."""
        return None

    def step_finished(self, event: StepFinished) -> Reply:
        """Called after the step's update, whether that was made or dropped."""
        return None

    def step_values(self) -> Values | None:
        """Returns values for the step's line, even if the step diverges. An incident asks for them too."""
        return None

    def step_validated(self, event: StepValidated) -> Reply:
        """Called after each validation that `trainer.validate_every` asks for."""
        return None

    def validation_started(self, event: ValidationStarted) -> Reply:
        """Called after an epoch's last step, before its validation."""
        return None

    def while_evaluating(self, event: Evaluating) -> Reply:
        """Called at the end of each validation, while the model is in eval mode and holds the scored weights."""
        return None

    def epoch_finished(self, event: EpochFinished) -> Reply:
        """Called after the epoch's validation, before its line is logged."""
        return None

    def run_finished(self, event: RunFinished) -> None:
        """Called when the process leaves the loop for any reason, an error included."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


@dataclass(kw_only=True)
class ValuePolicy(Policy, ABC):
    """A policy that schedules a value, which the engine logs and writes to `target`."""

    target: str | None = "optimizer.lr"  # None only logs the value
    initial: float | None = None  # the engine fills in the target's configured value
    by: Literal["epoch", "step"] = "epoch"

    @abstractmethod
    def value(self, initial: float, index: int) -> float:
        """Returns the value during an epoch (the first is 0) or a step (the first is 1)."""
