"""What the engine asks of data, tasks, schedulers and policies, and all that they know of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

State = dict[str, Any]
Scalars = Mapping[str, float]


class Stateful(Protocol):
    """State may hold tensors, numbers, strings, None, and lists, tuples and dicts of those."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> Any: ...


class Sink(Protocol):
    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None: ...


@runtime_checkable
class Averager(Protocol):
    """An optimizer or a policy that averages weights. Evaluation borrows the averages."""

    def averages(self) -> Mapping[Tensor, Tensor]:
        """Each parameter's average; empty until averaging has begun."""


# Data


class Shard(NamedTuple):
    """Which part of every batch this process takes."""

    rank: int = 0
    processes: int = 1


@dataclass(slots=True)
class Batch:
    data: Any  # what the task's `step` receives
    samples: Sequence[int]  # the indices that an incident reports
    last: bool = False  # ends a pass over the data
    fresh: bool = False  # does not continue the batch before, so carried state is reset
    lr_scale: float = 1.0
    filler: bool = False  # stands in where this process has no sample; it counts for nothing


class BatchStream(ABC):
    """Batches without end, pass after pass. Its state is the position of the next one."""

    @abstractmethod
    def __next__(self) -> Batch: ...

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    def length(self, pass_index: int) -> int | None:
        """The number of batches in a pass, if it is known."""
        return None

    def close(self) -> None:
        """Ends worker processes."""

    def one_pass(self) -> Iterator[Batch]:
        while True:
            batch = next(self)
            yield batch
            if batch.last:
                return


class Data(ABC):
    """Constructors only store settings; `prepare` reads the source."""

    domain: str | None = None  # data, task and model must agree on it, where they state one
    splits: Sequence[str] = ("train", "valid")

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        """Reads the source, with the vocabulary that `save` wrote to a folder if one is given."""

    @abstractmethod
    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream: ...

    def facts(self) -> dict[str, Any]:
        """Values, such as `vocab_size`, for models and tasks whose constructors name them."""
        return {}

    def checksums(self) -> dict[str, str]:
        """A run resumes only while these stay the same."""
        return {}

    def save(self, folder: Path) -> None:
        """Writes into the run what the tools need in order to work without the source."""

    def restore(self, folder: Path) -> None:
        """The tools call this instead of `prepare`. Afterwards `facts` must work."""
        self.prepare(folder)

    def is_restored(self, split: str) -> bool:
        """Whether `restore` was enough to stream this split."""
        return True


# Tasks


@dataclass(slots=True)
class Output:
    """A batch's result. Losses and metrics are sums: the engine divides once, by all counts together."""

    loss: Tensor  # reported; one sum, or better one sum per sample, so that incidents can name samples
    count: int  # the tokens or samples summed over
    objective: Tensor | None = None  # optimised in place of `loss`
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # named terms of the objective
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each a sum, or one per sample
    arrays: Mapping[str, Any] = field(default_factory=dict)  # in evaluation, for `arrays` and `metrics`


class Task(ABC):
    """How a model and a batch give a loss. Its state is what it carries from batch to batch."""

    domain: str | None = None
    counts_tokens = False  # adds ppl, bpc and speed/tokens_per_second
    wants_arrays = False  # turns `summarise` on

    @abstractmethod
    def step(self, model: Any, batch: Any) -> Output: ...

    def reset(self) -> None:
        """Forgets carried state."""

    def describe(self, batch: Any) -> list[str]:
        """One line of text per sample, for incidents."""
        return []

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Scalars:
        """Metrics of a whole split, from its joined `Output.arrays`."""
        return {}

    def to(self, device: torch.device) -> None:
        for value in vars(self).values():
            if isinstance(value, nn.Module):
                value.to(device)

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


class Scheduler(ABC):
    """The only writer of each group's `lr`."""

    interval: Literal["step", "epoch", "metric"]  # what moves it, apart from warm-up
    watches: str | None = None  # the epoch tag that it reads

    def plan(self, total_steps: int | None) -> None:
        """Called once, before the first step."""

    def step_finished(self) -> None:
        pass

    def epoch_finished(self, metrics: Scalars) -> None:
        pass

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...


@runtime_checkable
class Watcher(Protocol):
    """An optimizer that reads an epoch tag, as NT-ASGD reads the validation loss."""

    watches: str

    def epoch_finished(self, metrics: Scalars) -> Scalars: ...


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


class EpochStarted(NamedTuple):
    step: int  # steps finished so far
    epoch: int


class StepStarted(NamedTuple):
    step: int
    epoch: int


class GradientsReady(NamedTuple):
    step: int
    epoch: int
    loss: float
    grad_norm: float  # before clipping
    size: float  # the tokens or samples behind the loss
    overflow: bool  # the fp16 scaler's ordinary overflow


class StepFinished(NamedTuple):
    step: int
    epoch: int
    loss: float
    parts: Scalars
    lr: float
    updated: bool  # False if the update was dropped
    logged: bool  # scalars returned now reach the step axis
    recorder_bytes: int  # memory that the flight recorder holds


class ValidationStarted(NamedTuple):
    step: int
    epoch: int
    train_losses: Sequence[float]


class EpochFinished(NamedTuple):
    step: int
    epoch: int
    train_losses: Sequence[float]
    metrics: Scalars  # by tag: train/*, val/*, policy/*, speed/*
    timing: Scalars  # time/*
    lr: float
    arrays: Mapping[str, Any]  # the validation's, if a policy has set `wants_arrays`
    recorder_bytes: int  # memory that the flight recorder holds


class RunFinished(NamedTuple):
    step: int
    epoch: int
    status: str


# Requests


@dataclass(frozen=True)
class SkipUpdate:
    """From `gradients_ready`: drop this update."""


@dataclass(frozen=True)
class Save:
    """Write a checkpoint after this step."""


@dataclass(frozen=True)
class Stop:
    """Validate, save, test and end as `stopped`."""

    reason: str


@dataclass(frozen=True)
class Pause:
    """Save and end as `interrupted`, with exit code 75."""

    reason: str


@dataclass(frozen=True)
class Alarm:
    """From `gradients_ready` or `step_finished`: record an incident, and take the recorder's action."""

    reason: str


Request = SkipUpdate | Save | Stop | Pause | Alarm
Reply = Request | Scalars | Iterable[Request | Scalars] | None


@dataclass(frozen=True)
class Recording:
    """What the flight recorder keeps and does. conf/policy/spike.yaml explains the fields."""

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


class Policy:
    """Observes events and answers with requests, scalars by tag, or a list of both."""

    watches: str | None = None  # an epoch tag that it reads; checked at start-up
    wants_arrays = False
    recording: Recording | None = None  # turns the flight recorder on

    def run_started(self, event: RunStarted) -> Reply:
        return None

    def epoch_started(self, event: EpochStarted) -> Reply:
        return None

    def step_started(self, event: StepStarted) -> Reply:
        return None

    def gradients_ready(self, event: GradientsReady) -> Reply:
        return None

    def step_finished(self, event: StepFinished) -> Reply:
        return None

    def validation_started(self, event: ValidationStarted) -> Reply:
        return None

    def epoch_finished(self, event: EpochFinished) -> Reply:
        return None

    def run_finished(self, event: RunFinished) -> None:
        pass

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


@dataclass(kw_only=True)
class ValuePolicy(Policy, ABC):
    """Carries a value that the engine logs and writes to `target`."""

    target: str | None = "optimizer.lr"  # None only logs the value
    initial: float | None = None  # the engine fills in the target's configured value
    by: Literal["epoch", "step"] = "epoch"

    @abstractmethod
    def value(self, initial: float, index: int) -> float:
        """The value during an epoch (the first is 0) or a step (the first is 1)."""
