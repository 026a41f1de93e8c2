"""What is best. Checkpoints, the final test, the tools and sweeps all ask here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from steadytrain.contracts import Scalars
from steadytrain.improvement import is_step_tag, mode_for
from steadytrain.runs.catalog import Checkpoint, read_rescored
from steadytrain.runs.folder import RunFolder

Best = dict[str, Any]  # metric, value and step, as run.json has them


def is_withdrawn(best: Best | None, folder: RunFolder) -> bool:
    """Whether it may be from before a change of code, after which the checkpoints were scored again."""
    return best is not None and best["step"] <= read_rescored(folder)["step"]


@dataclass(frozen=True)
class Criterion:
    """The lowest or the highest value of one metric; of equals, the earliest. NaN is never best."""

    metric: str
    mode: str

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Criterion":
        """A run's config has its mode filled in, unless it was refused first."""
        metric = config["checkpoint"]["metric"]
        return cls(metric, mode_for(str(metric), config["checkpoint"].get("mode")))

    def __str__(self) -> str:
        return f"{self.mode} {self.metric}"

    def score(self, metrics: Scalars) -> float:
        """The value by which a validation competes; NaN if it does not."""
        return metrics.get(self.metric, math.nan)

    def cost(self, score: float) -> float:
        """Lower is better."""
        return score if self.mode == "min" else -score

    @property
    def worst(self) -> float:
        return max(math.inf, -math.inf, key=self.cost)

    def beats(self, score: float, other: float | None) -> bool:
        return not math.isnan(score) and (other is None or self.cost(score) < self.cost(other))

    def best_with(self, best: Best | None, metrics: Scalars, step: int) -> Best | None:
        """The best, once the metrics of a later step are counted in."""
        score = self.score(metrics)
        if self.beats(score, best["value"] if best else None):
            return {"metric": self.metric, "value": score, "step": step}
        return best

    def rank(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Best first.

        A validation that cut an epoch short counts only while it is the run's last, so that a run that goes
        on from there ends like one that never stopped. One by step would have been made in any case.
        """
        checkpoints = list(checkpoints)
        scored = [
            one
            for one in checkpoints
            if not math.isnan(self.score(one.metrics))
            and (not one.cut_short or one is checkpoints[-1] or is_step_tag(self.metric))
        ]
        return sorted(scored, key=lambda one: (self.cost(self.score(one.metrics)), one.step))
