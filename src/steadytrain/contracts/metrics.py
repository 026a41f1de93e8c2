"""Tells whether a metric is better lower or higher, and whether it is still improving."""

import math
import re
from collections.abc import Mapping

from steadytrain.contracts import Scalars, State
from steadytrain.contracts.settings import Mode

_USUAL_MODES: dict[str, Mode] = {"loss": "min", "ppl": "min", "bpc": "min", "accuracy": "max"}


def is_step_tag(tag: str) -> bool:
    """Returns whether a tag comes from a validation that `trainer.validate_every` asks for, as val/loss_step does."""
    return re.match(r"val[^/]*/[^/]*_step(/|$)", tag) is not None


def known_mode(tag: str, declared: Mapping[str, Mode] | None = None) -> Mode | None:
    """Returns "min" or "max" for a split's tag, from what the task has declared or from its name; or else None."""
    match = re.fullmatch(r"(?:train|test|val|val_[\w-]+)/(.+?)(?:_step(/.*)?)?", tag)
    name, modes = match[1] + (match[2] or "") if match else "", {**_USUAL_MODES, **(declared or {})}
    # Failing the whole name, it may be a part of the loss (loss/kl), or another optimizer's metric (critic/loss).
    return modes.get(name) or ("min" if name.startswith("loss/") else modes.get(name.partition("/")[2]))


def mode_for(tag: str, mode: Mode | None) -> Mode:
    """Returns `mode`, or else the tag's known mode, or else "min".

    A run never comes to that last resort, since it refuses a metric of unknown direction at start-up.
    """
    return mode or known_mode(tag) or "min"


class Ranks:
    """A base for classes that rank by a metric. If `mode` is None, the run takes it from what the task declares."""

    metric: str
    mode: Mode | None


class Improvement:
    """Tracks whether a metric is still improving, for early stopping and for the plateau scheduler.

    A loss is an improvement when it is under max(b - atol, b - rtol * |b|), where b was the last improvement.
    """

    def __init__(self, rtol: float = 0.0, atol: float = 0.0) -> None:
        self._rtol, self._atol = rtol, atol
        self._watched = ""
        self._best = math.inf
        self._waited = 0

    def stalls(self, metric: str, mode: Mode | None, metrics: Scalars, patience: int) -> bool:
        """Returns True once more than `patience` values in a row have not improved. The wait then starts again.

        Lines without the metric do not count, since it is logged either on the step axis or on the epoch axis.
        """
        if metric not in metrics:
            return False
        mode = mode_for(metric, mode)
        if self._watched != f"{mode} {metric}":  # a resume may have changed either
            self._watched, self._best, self._waited = f"{mode} {metric}", math.inf, 0
        loss = metrics[metric] if mode == "min" else -metrics[metric]
        if loss < self._best - self._margin():
            self._best, self._waited = loss, 0
            return False
        self._waited = self._waited + 1 if self._waited < patience else 0
        return self._waited == 0

    def forget(self) -> None:
        """Forgets the best value, and starts the wait again."""
        self._best, self._waited = math.inf, 0

    def _margin(self) -> float:
        if not math.isfinite(self._best):
            return 0.0
        return self._atol if self._rtol == math.inf else min(self._atol, self._rtol * abs(self._best))

    def state_dict(self) -> State:
        return {"watched": self._watched, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: State) -> None:
        self._watched, self._best, self._waited = state["watched"], state["best"], state["waited"]
