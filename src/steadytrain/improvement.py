"""Whether a metric is still improving: shared by the plateau scheduler and two policies."""

import math
import re

from steadytrain.contracts import Scalars, State
from steadytrain.values import Mode


def is_step_tag(tag: str) -> bool:
    """Whether it comes from `trainer.validate_every`, as val/loss_step does."""
    return re.match(r"val[^/]*/[^/]*_step(/|$)", tag) is not None


class Improvement:
    """A loss counts when it is under max(b - atol, b - rtol * |b|), b being the last that counted."""

    def __init__(self, mode: Mode, rtol: float = 0.0, atol: float = 0.0) -> None:
        self._mode, self._rtol, self._atol = mode, rtol, atol
        self._watched = ""
        self._best = math.inf
        self._waited = 0

    def stalls(self, metric: str, metrics: Scalars, patience: int) -> bool:
        """True once more than `patience` values in a row have not counted; the wait then starts again.

        A metric is on the step axis or on the epoch axis, and the other's lines do not count.
        """
        if metric not in metrics:
            return False
        if self._watched != f"{self._mode} {metric}":  # a resume may have changed either
            self._watched, self._best, self._waited = f"{self._mode} {metric}", math.inf, 0
        loss = metrics[metric] if self._mode == "min" else -metrics[metric]
        if loss < self._best - self._margin():
            self._best, self._waited = loss, 0
            return False
        self._waited = self._waited + 1 if self._waited < patience else 0
        return self._waited == 0

    def _margin(self) -> float:
        if not math.isfinite(self._best):
            return 0.0
        return self._atol if self._rtol == math.inf else min(self._atol, self._rtol * abs(self._best))

    def state_dict(self) -> State:
        return {"watched": self._watched, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: State) -> None:
        self._watched, self._best, self._waited = state["watched"], state["best"], state["waited"]
