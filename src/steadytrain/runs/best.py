"""What is best. Checkpoints, the final test, the tools and sweeps all ask here."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from steadytrain.contracts import Scalars, State
from steadytrain.contracts.metrics import is_step_tag, mode_for
from steadytrain.errors import DamagedError, UsageError
from steadytrain.runs.catalog import Checkpoint, list_checkpoints, read_rescored
from steadytrain.runs.folder import RunFolder, step_folders
from steadytrain.runs.record import Best
from steadytrain.runs.storage import read_manifest, read_state, scored_weights

log = logging.getLogger(__name__)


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


Weights = Literal["scored", "raw"]


def choose_checkpoint(folder: RunFolder, which: str | None) -> Checkpoint:
    """`which` is "best", "last" or a step; None is the best, or the last if none has been scored."""
    unusable = {step: f"{path} is gone." for step, path in folder.lost_checkpoints().items()}
    for step, path in step_folders(folder.checkpoints).items():
        try:
            read_manifest(path)
        except UsageError as error:
            if path.exists():  # or a live run has just pruned it
                unusable[step] = str(error)
    checkpoints = list_checkpoints(folder)
    if not checkpoints:
        raise UsageError(" ".join([f"{folder.path} has no checkpoint.", *unusable.values()]))
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    # Another checkpoint must not stand in for the one that was meant.
    last, recorded = max([checkpoints[-1].step, *unusable]), folder.record().best
    best = recorded["step"] if recorded else None
    meant = {None: last if best is None else best, "best": best, "last": last}.get(which, which)
    if problem := {str(step): text for step, text in unusable.items()}.get(str(meant)):
        raise DamagedError(f"{problem} Name another checkpoint by its step: {steps}.")
    if which in (None, "best"):
        config = folder.settings()
        criterion = Criterion.of(config)
        ranked = criterion.rank(checkpoints) if config["checkpoint"]["keep_best"] else []
        if ranked:
            return ranked[0]
        if which:
            raise UsageError(
                f"No checkpoint is kept as the best by {criterion.metric}. Choose last, or one of {steps}."
            )
        log.warning("No checkpoint is kept as the best by %s; using the last.", criterion.metric)
    if which in (None, "last"):
        return checkpoints[-1]
    for checkpoint in checkpoints:
        if which and which.isdigit() and checkpoint.step == int(which):
            return checkpoint
    raise UsageError(f"{folder.path} has no checkpoint '{which}'. Choose best, last, or one of {steps}.")


def read_weights(checkpoint: Checkpoint, weights: Weights = "scored") -> State:
    return weights_in(read_state(checkpoint.path), weights)


def weights_in(saved: State, weights: Weights) -> State:
    return saved["shared"]["model"] if weights == "raw" else scored_weights(saved["shared"])


@contextmanager
def naming_misfits(source: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:3]]
        raise UsageError(
            "\n".join([f"The weights of {source} do not fit the model's settings:", *problems])
        ) from error
