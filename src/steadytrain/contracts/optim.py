"""The contract for schedulers, and two optional roles for optimizers: watching a metric, and averaging weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

from steadytrain.contracts.common import Scalars, State


class Scheduler(ABC):
    """A learning-rate schedule. It is the only lasting writer of each parameter group's `lr`."""

    interval: Literal["step", "epoch", "metric"]  # what moves it, apart from warm-up
    watches: str | None = None  # the tag that it reads

    def plan(self, total_steps: int | None) -> None:
        """Receives the run's length in steps, or None if unknown. It is called once, before the first step."""

    def step_finished(self) -> None:
        """Moves the schedule on by a step. It is called after skipped steps too."""

    def step_validated(self, metrics: Scalars) -> None:
        """Receives the metrics of each validation that `trainer.validate_every` asks for."""

    def epoch_finished(self, metrics: Scalars) -> None:
        """Moves the schedule on by an epoch, and receives that epoch's metrics by tag."""

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...


@runtime_checkable
class Watcher(Protocol):
    """An optimizer that reads an epoch tag, as NT-ASGD reads the validation loss."""

    watches: str

    def epoch_finished(self, metrics: Scalars) -> Scalars:
        """Receives the metrics of an epoch's validation, and returns scalars to log with them."""


@runtime_checkable
class Averager(Protocol):
    """An optimizer or a policy that averages weights. Evaluation scores the averages in place of the weights."""

    def averages(self) -> Mapping[Tensor, Tensor]:
        """Returns each parameter's average. The mapping is empty until averaging has begun."""
