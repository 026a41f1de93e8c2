"""Detects loss spikes, and sets up the flight recorder that acts on them."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

from steadytrain.contracts import MAIN, Alarm, GradientsReady, Policy, Recording, Reply, State
from steadytrain.contracts.policies import ignores_gradients
from steadytrain.contracts.settings import Count, Natural, Positive

_MEMORY = 100  # steps from which the ordinary deviation is taken
_REFRESH = 10  # steps between two estimates of it
# How far healthy runs at small batches stray above their mean, in units of `_Baseline.scatter`.
_STRAY = 6.0
_MIN_NORM_RATIO = math.log(100)  # healthy LSTMs under SGD show jumps of 30


class _Series:
    """Recent values, and how far a value ordinarily lies from the mean of those before it."""

    def __init__(self, window: int) -> None:
        self.recent: deque[float] = deque(maxlen=window)
        self.deviations: deque[float] = deque(maxlen=_MEMORY)
        self.mean = 0.0
        self.spread = math.inf
        self.count = 0

    def add(self, value: float) -> None:
        if self.recent:
            self.deviations.append(abs(value - self.mean))
        self.recent.append(value)
        self.mean = sum(self.recent) / len(self.recent)
        self.count += 1
        if self.count % _REFRESH == 0:
            # The ninth decile: a few earlier spikes do not move it.
            self.spread = sorted(self.deviations)[len(self.deviations) * 9 // 10]

    def state_dict(self) -> State:
        return {**vars(self), "recent": list(self.recent), "deviations": list(self.deviations)}

    def load_state_dict(self, state: State) -> None:
        recent = deque(state["recent"], self.recent.maxlen)
        vars(self).update(state, recent=recent, deviations=deque(state["deviations"], _MEMORY))


class _Baseline:
    """What is ordinary for one optimizer's loss and gradients."""

    def __init__(self, window: int) -> None:
        self.losses, self.log_norms = _Series(window), _Series(window)
        self.usual_size = 0.0
        self.alarms_in_a_row = 0
        self.pairs: deque[tuple[float, float]] = deque(maxlen=_MEMORY)  # each loss, and the mean before it

    def scatter(self) -> float:
        """Returns the distance from the median to the ninth decile of log(loss / mean), or 0 if it is unknown.

        On this scale, the noisy loss of a small batch looks ordinary.
        """
        if len(self.pairs) < _REFRESH or any(loss < 0 or mean < 0 for loss, mean in self.pairs):
            return 0.0
        logs = sorted(math.log((loss + 1e-30) / (mean + 1e-30)) for loss, mean in self.pairs)
        return logs[len(logs) * 9 // 10] - logs[len(logs) // 2]

    def state_dict(self) -> State:
        series = {"losses": self.losses.state_dict(), "log_norms": self.log_norms.state_dict()}
        return {**vars(self), **series, "pairs": [number for pair in self.pairs for number in pair]}

    def load_state_dict(self, state: State) -> None:
        self.losses.load_state_dict(state["losses"])
        self.log_norms.load_state_dict(state["log_norms"])
        self.usual_size, self.alarms_in_a_row = state["usual_size"], state["alarms_in_a_row"]
        numbers = state.get("pairs", ())
        self.pairs.extend(zip(numbers[::2], numbers[1::2], strict=True))


@dataclass(kw_only=True)
class Spike(Policy):
    """Raises an alarm when the loss or the gradient norm jumps. conf/policy/spike.yaml explains the settings.

    The engine itself raises the alarm for non-finite numbers.
    """

    warmup: Natural = 30
    window: Count = 10
    factor: Positive = 25.0
    outlier: Positive | None = 8.0
    action: Literal["record", "stop", "skip", "rollback"] = "record"
    capacity: Count = 10
    every: Count = 100
    after: Natural = 10
    max_incidents: Natural = 5
    max_megabytes: Positive = 1024.0
    lookback: Natural = 3
    lr_factor: Positive = 1.0
    max_rollbacks: Natural = 20
    max_skips: Count = 50

    untracked = ("_baselines",)  # state_dict has them

    def __post_init__(self) -> None:
        self.recording = Recording(**{name: getattr(self, name) for name in Recording.__annotations__})
        self._baselines: defaultdict[str, _Baseline] = defaultdict(partial(_Baseline, self.window))

    @ignores_gradients
    def gradients_ready(self, event: GradientsReady) -> Reply:
        if not (math.isfinite(event.loss) and math.isfinite(event.grad_norm)):
            return None
        baseline, log_norm = (
            self._baselines[event.optimizer],
            math.log(event.grad_norm) if event.grad_norm > 0 else None,
        )
        reason = (
            self._examine(event, log_norm, baseline)
            if event.step > self.warmup and baseline.losses.recent
            else None
        )
        baseline.alarms_in_a_row = baseline.alarms_in_a_row + 1 if reason else 0
        # A spike is kept out of the baseline, or it would hide the next; a lasting change becomes the baseline.
        if baseline.alarms_in_a_row == 0 or baseline.alarms_in_a_row > self.window:
            if baseline.losses.recent:
                baseline.pairs.append((event.loss, baseline.losses.mean))
            baseline.losses.add(event.loss)
            if log_norm is not None:
                baseline.log_norms.add(log_norm)
            baseline.usual_size += (event.size - baseline.usual_size) / min(baseline.losses.count, _MEMORY)
        return Alarm(reason) if reason else None

    def _examine(self, event: GradientsReady, log_norm: float | None, baseline: _Baseline) -> str | None:
        """Returns why the step is a spike, or None if it is ordinary."""
        loss, mean = event.loss, baseline.losses.mean
        # A short batch is noisier, through no fault of the run.
        noise = math.sqrt(baseline.usual_size / event.size) if event.size < baseline.usual_size else 1.0
        if (
            mean > 0
            and loss > self.factor * mean
            and self._stands_out(loss, baseline, math.log(self.factor, 25) * noise)
        ):
            return f"loss {loss:.4g} is over {self.factor:g} times the recent mean of {mean:.4g}"
        # Most steps are within the least margins, which spares working out the others.
        if self.outlier is None or (
            loss - mean <= self.outlier * baseline.losses.spread
            and (log_norm is None or log_norm - baseline.log_norms.mean <= _MIN_NORM_RATIO)
        ):
            return None
        margin = self.outlier * noise * max(baseline.losses.spread, 0.02 * abs(mean), 1e-3)
        if loss - mean > margin and self._stands_out(loss, baseline, self.outlier / 8 * noise):
            return f"loss {loss:.4g} is an outlier from the recent mean of {mean:.4g}"
        norms = baseline.log_norms
        if log_norm is not None and log_norm - norms.mean - math.log(noise) > max(
            self.outlier / 2 * norms.spread, _MIN_NORM_RATIO
        ):
            return f"gradient norm {event.grad_norm:.4g} is an outlier from the recent {math.exp(norms.mean):.4g}"
        return None

    def _stands_out(self, loss: float, baseline: _Baseline, strictness: float) -> bool:
        """Returns whether the loss stands out even from the scatter of a noisy run.

        `strictness` is 1 at the default thresholds, and grows with them.
        """
        if not (scatter := baseline.scatter()) or baseline.losses.mean <= 0:
            return True
        highest = max(earlier for earlier, _ in baseline.pairs)
        return (
            math.log(loss / baseline.losses.mean) > _STRAY * strictness * scatter
            or loss > self.factor * highest
        )

    def state_dict(self) -> State:
        others = {name: baseline.state_dict() for name, baseline in self._baselines.items() if name != MAIN}
        return self._baselines[MAIN].state_dict() | ({"optimizers": others} if others else {})

    def load_state_dict(self, state: State) -> None:
        self._baselines.clear()
        for name, saved in {MAIN: state, **state.get("optimizers", {})}.items():
            self._baselines[name].load_state_dict(saved)
