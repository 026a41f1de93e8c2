"""Learning-rate schedules. Each is a factor on the configured rate, so `optimizer.lr` is the peak."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler

from steadytrain.contracts import Scalars, Scheduler, State
from steadytrain.contracts.metrics import Improvement, Ranks
from steadytrain.contracts.settings import Count, Fraction, Mode, Natural, NonNegative, Positive
from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import members_of
from steadytrain.state.packing import pack

_Interval = Literal["step", "epoch", "metric"]


@dataclass
class _Factor(Scheduler):
    """A schedule that warms up, and multiplies each group's configured rate by `_factor`."""

    optimizer: Optimizer
    warmup_steps: Natural = 0

    def __post_init__(self) -> None:
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._steps = self._epochs = 0

    @abstractmethod
    def _factor(self) -> float:
        """Returns the factor for the coming update, apart from warm-up."""

    def _write(self) -> None:
        factor = self._factor()
        if self._steps < self.warmup_steps:
            factor *= (self._steps + 1) / self.warmup_steps
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor

    def plan(self, total_steps: int | None) -> None:
        self._write()

    def step_finished(self) -> None:
        self._steps += 1
        if self.interval == "step" or self._steps <= self.warmup_steps:
            self._write()

    def epoch_finished(self, metrics: Scalars) -> None:
        self._epochs += 1
        self._write()

    def state_dict(self) -> State:
        return {"steps": self._steps, "epochs": self._epochs}

    def load_state_dict(self, state: State) -> None:
        self._steps, self._epochs = state["steps"], state["epochs"]
        self._write()


@dataclass
class Constant(_Factor):
    """Holds the configured rate, after warm-up."""

    interval = "epoch"

    def _factor(self) -> float:
        return 1.0


@dataclass
class Step(_Factor):
    """Multiplies the rate by `gamma` every `step_size` epochs; first at `first_epoch`, if that is given."""

    step_size: Count = 10
    gamma: Positive = 0.1
    first_epoch: Natural | None = None
    interval = "epoch"

    def _factor(self) -> float:
        first = self.step_size if self.first_epoch is None else self.first_epoch
        return self.gamma ** max(0, (self._epochs - first) // self.step_size + 1)


@dataclass
class _Decay(_Factor):
    """After warm-up, stays at the peak for the share `hold` of the steps, then falls to `final_factor`."""

    total_steps: Count | None = None  # None: the length of the run
    final_factor: NonNegative = 0.0
    hold: Fraction = 0.0
    interval = "step"

    @abstractmethod
    def _remaining(self, progress: float) -> float: ...

    def plan(self, total_steps: int | None) -> None:
        total = self.total_steps or total_steps
        if total is None:
            raise UsageError(
                "The scheduler needs the length of the run: set trainer.max_steps or scheduler.total_steps."
            )
        self._start = self.warmup_steps + self.hold * max(0, total - self.warmup_steps)
        self._span = max(1.0, total - self._start)
        self._write()

    def _factor(self) -> float:
        progress = min(1.0, max(0.0, (self._steps - self._start) / self._span))
        return self.final_factor + (1 - self.final_factor) * self._remaining(progress)


@dataclass
class Cosine(_Decay):
    """Lowers the rate along half a cosine."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Linear(_Decay):
    """Lowers the rate along a straight line."""

    def _remaining(self, progress: float) -> float:
        return 1 - progress


@dataclass
class Noam(_Factor):
    """Linear warm-up, then the inverse square root of the step (Vaswani et al., 2017)."""

    warmup_steps: Count = 400
    interval = "step"

    def _factor(self) -> float:
        return min(1.0, math.sqrt(self.warmup_steps / (self._steps + 1)))


@dataclass
class Plateau(_Factor, Ranks):
    """Multiplies the rate by `factor` after more than `patience` validations without improvement."""

    metric: str = "val/loss"
    mode: Mode | None = None
    factor: Positive = 0.25
    patience: Natural = 1
    rtol: NonNegative = 1e-4
    min_factor: NonNegative = 0.0
    interval = "metric"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.watches = self.metric
        self._improvement = Improvement(rtol=self.rtol, atol=math.inf)
        self._scale = 1.0

    def _factor(self) -> float:
        return max(self._scale, self.min_factor)

    def step_validated(self, metrics: Scalars) -> None:
        if self._improvement.stalls(self.metric, self.mode, metrics, self.patience):
            self._scale *= self.factor
            self._write()

    def epoch_finished(self, metrics: Scalars) -> None:
        self.step_validated(metrics)
        super().epoch_finished(metrics)

    def forget_scores(self) -> None:
        """Forgets the best score, when later ones are not comparable with it. The rate keeps its cuts."""
        self._improvement.forget()

    def state_dict(self) -> State:
        return {**super().state_dict(), "scale": self._scale, "improvement": self._improvement.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._scale = state["scale"]
        self._improvement.load_state_dict(state["improvement"])
        super().load_state_dict(state)


def _built(build: Any, optimizer: Optimizer) -> Any:
    """Builds a scheduler, and first any that it holds, as `SequentialLR` does, since they need the optimizer too."""
    if isinstance(build, partial) and "schedulers" in build.keywords:
        return build(
            optimizer=optimizer,
            schedulers=[_built(member, optimizer) for member in build.keywords["schedulers"]],
        )
    return build(optimizer)


def _usual_interval(scheduler: Any) -> _Interval:
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return "metric"
    members = map(_usual_interval, members_of(scheduler))
    by_step = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) or "step" in members
    return "step" if by_step else "epoch"


def _plain_part(state: State) -> State:
    """Returns the entries of a torch scheduler's state that a checkpoint can store as they are.

    torch's `state_dict` has all of a scheduler's attributes. Objects among them are saved like the attributes of any
    user's object.
    """
    plain = {}
    for name, value in state.items():
        is_members = isinstance(value, list) and all(type(member) is dict for member in value)
        with suppress(UsageError):
            pack(value := list(map(_plain_part, value)) if is_members else value, name)
            plain[name] = value
    return plain


class TorchScheduler(Scheduler):
    """Adapts any class of `torch.optim.lr_scheduler`; `build` makes it from the optimizer."""

    def __init__(
        self,
        optimizer: Optimizer,
        build: Callable[[Optimizer], Any],
        interval: _Interval | None = None,
        metric: str = "val/loss",
    ) -> None:
        self._configured = optimizer.param_groups[0]["lr"]
        self._scheduler = _built(build, optimizer)
        self.interval = interval or _usual_interval(self._scheduler)
        self.watches = metric if self.interval == "metric" else None

    def step_finished(self) -> None:
        if self.interval == "step":
            self._scheduler.step()

    def step_validated(self, metrics: Scalars) -> None:
        if self.watches and self.watches in metrics:
            self._scheduler.step(metrics[self.watches])

    def epoch_finished(self, metrics: Scalars) -> None:
        self.step_validated(metrics)
        if self.interval == "epoch":
            self._scheduler.step()

    def forget_scores(self) -> None:
        """Makes a `ReduceLROnPlateau` forget its best score, when later ones are not comparable with it."""
        if isinstance(plateau := self._scheduler, lr_scheduler.ReduceLROnPlateau):
            plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0

    def state_dict(self) -> State:
        return {"configured": self._configured, "scheduler": _plain_part(self._scheduler.state_dict())}

    def load_state_dict(self, state: State) -> None:
        if state["configured"] != self._configured:
            raise UsageError(
                "optimizer.lr cannot change under a torch scheduler, whose state holds the old rate. "
                "Scale it instead: +policy=constant policy.constant.initial=RATE"
            )
        self._scheduler.load_state_dict(state["scheduler"])
