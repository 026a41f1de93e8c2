"""Values that change with the epoch or the step."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steadytrain.contracts import EpochFinished, State, StepValidated, ValuePolicy
from steadytrain.contracts.metrics import Improvement, Ranks, is_step_tag
from steadytrain.contracts.settings import Count, Mode, Natural, NonNegative, Positive, import_function
from steadytrain.errors import UsageError


@dataclass(kw_only=True)
class Constant(ValuePolicy):
    """Holds the value at `initial`."""

    def value(self, initial: float, index: int) -> float:
        return initial


@dataclass(kw_only=True)
class Exponential(ValuePolicy):
    """Multiplies the value by `multiplier` every `step_length` epochs or steps."""

    multiplier: Positive
    step_length: Count = 1
    floordiv: bool = True  # in steps of `step_length`, or continuously
    min_value: float | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        self._low = -math.inf if self.min_value is None else self.min_value
        self._high = math.inf if self.max_value is None else self.max_value
        if self._low > self._high:
            raise UsageError("min_value is above max_value.")

    def value(self, initial: float, index: int) -> float:
        elapsed = index - (self.by == "step")
        power = elapsed // self.step_length if self.floordiv else elapsed / self.step_length
        try:
            value = initial * float(self.multiplier) ** power
        except OverflowError:
            value = math.copysign(math.inf, initial) if initial else 0.0
        return min(max(value, self._low), self._high)


def _by_index(name: str, values: Mapping[Any, float] | None) -> list[tuple[int, float]]:
    if not values:
        raise UsageError(f"{name} is missing: give a map such as {{3:0.5,6:0.1}}.")
    for index in values:
        if not str(index).isdigit():
            raise UsageError(f"{name}: '{index}' is not an epoch or step number.")
    return sorted((int(index), value) for index, value in values.items())


@dataclass(kw_only=True)
class Schedule(ValuePolicy):
    """Multiplies the value by given factors, each from a given epoch or step on."""

    epoch2value_multiplier: Mapping[Any, float] | None = None
    multiplier: float | None = None  # with `epochs`, in place of the map
    epochs: Sequence[Natural] | None = None

    def __post_init__(self) -> None:
        if self.multiplier is None and self.epochs is None:
            self._multipliers = _by_index("epoch2value_multiplier", self.epoch2value_multiplier)
        elif self.epoch2value_multiplier is None and self.multiplier is not None and self.epochs:
            self._multipliers = [(epoch, self.multiplier) for epoch in self.epochs]
        else:
            raise UsageError("Give either epoch2value_multiplier, or both multiplier and epochs.")

    def value(self, initial: float, index: int) -> float:
        return math.prod((multiplier for at, multiplier in self._multipliers if at <= index), start=initial)


@dataclass(kw_only=True)
class Switch(ValuePolicy):
    """Switches to given values, each from a given epoch or step on."""

    epoch_to_value: Mapping[Any, float] | None = None

    def __post_init__(self) -> None:
        self._values = _by_index("epoch_to_value", self.epoch_to_value)

    def value(self, initial: float, index: int) -> float:
        return next((value for at, value in reversed(self._values) if at <= index), initial)


@dataclass(kw_only=True)
class Function(ValuePolicy):
    """Takes the value from `function(index, *args, **kwargs)`, where the index is the epoch or the step."""

    function: Any  # a dotted path
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._call = (
            self.function if callable(self.function) else import_function(str(self.function), "function")
        )
        if self.initial is not None:
            raise UsageError(
                "initial does not apply: the function gives every value. Pass it in args or kwargs."
            )
        if self.target is None:
            self.initial = 0.0  # unused, but there is no target to take it from
        try:
            inspect.signature(self._call).bind(0, *self.args or (), **self.kwargs or {})
        except TypeError as error:
            raise UsageError(f"args and kwargs do not fit {self.function}: {error}.") from error
        except ValueError:
            pass  # a built-in without a signature

    def value(self, initial: float, index: int) -> float:
        return self._call(index, *self.args or (), **self.kwargs or {})


@dataclass(kw_only=True)
class Plateau(ValuePolicy, Ranks):
    """Multiplies the value by `multiplier` whenever a metric has stopped improving."""

    multiplier: Positive
    patience: Natural
    rtol: NonNegative = 0.0
    atol: NonNegative = 0.0
    metric: str = "train/loss"
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if is_step_tag(self.metric):
            self.by = "step"
        elif self.by != "epoch":
            raise UsageError(f"by=step does not apply: {self.metric} is judged once an epoch.")
        self.watches = self.metric
        self._improvement = Improvement(self.rtol, self.atol)
        # Each cut's first epoch or step, and its factor. A resume may have moved the metric to the other axis.
        self._cuts: dict[str, list[tuple[int, float]]] = {"epoch": [], "step": []}

    def value(self, initial: float, index: int) -> float:
        cuts = (cut for by, made in self._cuts.items() for at, cut in made if by != self.by or at <= index)
        return math.prod(cuts, start=initial)

    def step_validated(self, event: StepValidated) -> None:
        self._cut_if_stalled(event)

    def epoch_finished(self, event: EpochFinished) -> None:
        self._cut_if_stalled(event)

    def _cut_if_stalled(self, event: StepValidated | EpochFinished) -> None:
        if self._improvement.stalls(self.metric, self.mode, event.metrics, self.patience):
            self._cuts[self.by].append((getattr(event, self.by) + 1, self.multiplier))

    def forget_scores(self) -> None:
        """Forgets the best score, when later ones are not comparable with it."""
        self._improvement.forget()

    def state_dict(self) -> State:
        by_step = {"step_cuts": list(self._cuts["step"])} if self._cuts["step"] else {}
        return {"cuts": list(self._cuts["epoch"]), "improvement": self._improvement.state_dict(), **by_step}

    def load_state_dict(self, state: State) -> None:
        self._cuts = {"epoch": list(state["cuts"]), "step": list(state.get("step_cuts", ()))}
        self._improvement.load_state_dict(state["improvement"])
