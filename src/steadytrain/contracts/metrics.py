"""Which way is better for a metric, and whether it is still improving."""

import math
import re
from collections.abc import Mapping

from steadytrain.contracts import Scalars, State
from steadytrain.contracts.settings import Mode

_USUAL_MODES: dict[str, Mode] = {"loss": "min", "ppl": "min", "bpc": "min", "accuracy": "max"}


def is_step_tag(tag: str) -> bool:
    """Whether it comes from `trainer.validate_every`, as val/loss_step does."""
    return re.match(r"val[^/]*/[^/]*_step(/|$)", tag) is not None


def known_mode(tag: str, declared: Mapping[str, Mode] | None = None) -> Mode | None:
    """Which way is better for a tag of training or a held-out split, by what the task has declared or by its name."""
    match = re.fullmatch(r"(?:train|test|val|val_[\w-]+)/(.+?)(?:_step(/.*)?)?", tag)
    name, modes = match[1] + (match[2] or "") if match else "", {**_USUAL_MODES, **(declared or {})}
    # After the whole name: a part of the loss, as in loss/kl; and another optimizer's, as in critic/loss.
    return modes.get(name) or ("min" if name.startswith("loss/") else modes.get(name.partition("/")[2]))


def mode_for(tag: str, mode: Mode | None) -> Mode:
    """A run refuses a metric whose direction is unknown at start-up, so the last resort serves only other callers."""
    return mode or known_mode(tag) or "min"


class Ranks:
    """Compares the values of one metric. Where `mode` is None, the run fills it in from what the task declares."""

    metric: str
    mode: Mode | None


class Improvement:
    """A loss counts when it is under max(b - atol, b - rtol * |b|), b being the last that counted."""

    def __init__(self, rtol: float = 0.0, atol: float = 0.0) -> None:
        self._rtol, self._atol = rtol, atol
        self._watched = ""
        self._best = math.inf
        self._waited = 0

    def stalls(self, metric: str, mode: Mode | None, metrics: Scalars, patience: int) -> bool:
        """True once more than `patience` values in a row have not counted; the wait then starts again.

        A metric is on the step axis or on the epoch axis, and the other's lines do not count.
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
        self._best, self._waited = math.inf, 0

    def _margin(self) -> float:
        if not math.isfinite(self._best):
            return 0.0
        return self._atol if self._rtol == math.inf else min(self._atol, self._rtol * abs(self._best))

    def state_dict(self) -> State:
        return {"watched": self._watched, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: State) -> None:
        self._watched, self._best, self._waited = state["watched"], state["best"], state["waited"]
