"""Schedulers, and the roles that an optimizer may fill."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

from steadytrain.contracts.common import Scalars, State


class Scheduler(ABC):
    """The only writer of each group's `lr`."""

    interval: Literal["step", "epoch", "metric"]  # what moves it, apart from warm-up
    watches: str | None = None  # the tag that it reads

    def plan(self, total_steps: int | None) -> None:
        """Called once, before the first step."""

    def step_finished(self) -> None:
        pass

    def step_validated(self, metrics: Scalars) -> None:
        """After each validation that `trainer.validate_every` asks for."""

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


@runtime_checkable
class Averager(Protocol):
    """An optimizer or a policy that averages weights. Evaluation borrows the averages."""

    def averages(self) -> Mapping[Tensor, Tensor]:
        """Each parameter's average; empty until averaging has begun."""
