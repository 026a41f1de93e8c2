"""Decides which checkpoint is the best, and which one a tool loads.

- `Criterion` is the one definition of "best". Training, pruning, the final test and sweeps all rank by it.
- `choose_checkpoint` turns "best", "last" or a step into the checkpoint that a tool or `init_from` loads.
- `read_weights` reads the model's weights from that checkpoint.

A run chooses for its own resume and its final test in checkpoints.py: see `load_latest` and `choose_for_test`.
"""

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

Weights = Literal["scored", "raw"]  # as validation saw them, with any averages; or as the optimizer left them


# Which checkpoint is the best


@dataclass(frozen=True)
class Criterion:
    """Defines "best" as the lowest or highest value of one metric. The earlier step wins a tie; NaN never wins."""

    metric: str
    mode: str  # "min" or "max"

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Criterion":
        """Returns the criterion that a run's config sets with `checkpoint.metric` and `checkpoint.mode`."""
        metric = config["checkpoint"]["metric"]
        # A run that was refused at its start has not had its mode filled in.
        return cls(metric, mode_for(str(metric), config["checkpoint"].get("mode")))

    def __str__(self) -> str:
        return f"{self.mode} {self.metric}"

    def score(self, metrics: Scalars) -> float:
        """Returns the metric's value among a validation's metrics, or NaN if it is not there."""
        return metrics.get(self.metric, math.nan)

    def cost(self, score: float) -> float:
        """Returns the score with its sign set so that lower is better."""
        return score if self.mode == "min" else -score

    @property
    def worst(self) -> float:
        """The infinity that every finite score beats."""
        return math.inf if self.mode == "min" else -math.inf

    def beats(self, score: float, other: float | None) -> bool:
        """Returns whether `score` is strictly better than `other`. Any score but NaN beats None."""
        return not math.isnan(score) and (other is None or self.cost(score) < self.cost(other))

    def best_with(self, best: Best | None, metrics: Scalars, step: int) -> Best | None:
        """Returns a new best if these metrics of a later step beat the best so far, and otherwise `best` itself."""
        score = self.score(metrics)
        if self.beats(score, best["value"] if best else None):
            return {"metric": self.metric, "value": score, "step": step}
        return best

    def rank(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Takes checkpoints oldest first, and returns those that have a score, best first.

        A validation that cut an epoch short counts only while it is the run's last, so that a run that goes on from
        there ends like one that never stopped. A metric that is validated by step always counts, since that
        validation would have been made in any case.
        """
        checkpoints = list(checkpoints)
        scored = [
            checkpoint
            for checkpoint in checkpoints
            if not math.isnan(self.score(checkpoint.metrics))
            and (not checkpoint.cut_short or checkpoint is checkpoints[-1] or is_step_tag(self.metric))
        ]
        return sorted(
            scored, key=lambda checkpoint: (self.cost(self.score(checkpoint.metrics)), checkpoint.step)
        )


def is_withdrawn(best: Best | None, folder: RunFolder) -> bool:
    """Returns whether a best score may be from before a change of code that had the checkpoints scored again."""
    return best is not None and best["step"] <= read_rescored(folder)["step"]


# Which checkpoint a tool loads


def choose_checkpoint(folder: RunFolder, which: str | None) -> Checkpoint:
    """Returns the checkpoint that `which` names: "best", "last" or a step's number.

    None means the best, or the last if none is kept as the best. If the checkpoint that is meant is gone, or its
    manifest is damaged, this raises an error rather than choose another.
    """
    unusable = {step: f"{path} is gone." for step, path in folder.lost_checkpoints().items()}
    for step, path in step_folders(folder.checkpoints).items():
        try:
            read_manifest(path)
        except UsageError as error:
            if path.exists():  # Otherwise a live run has just pruned it.
                unusable[step] = str(error)
    checkpoints = list_checkpoints(folder)
    if not checkpoints:
        raise UsageError(" ".join([f"{folder.path} has no checkpoint.", *unusable.values()]))
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    # The list lacks the unusable checkpoints, so run.json has to say whether the best is one of them.
    last, recorded = max([checkpoints[-1].step, *unusable]), folder.record().best
    best = recorded["step"] if recorded else None
    steps_by_name = {"best": best, "last": last, None: last if best is None else best}
    meant = int(which) if which and which.isdecimal() else steps_by_name.get(which)
    if meant is not None and (problem := unusable.get(meant)):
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
        if checkpoint.step == meant:
            return checkpoint
    raise UsageError(f"{folder.path} has no checkpoint '{which}'. Choose best, last, or one of {steps}.")


def read_weights(checkpoint: Checkpoint, weights: Weights = "scored") -> State:
    """Verifies a checkpoint's files, and returns the model's `state_dict` from them."""
    return weights_in(read_state(checkpoint.path), weights)


def weights_in(saved: State, weights: Weights) -> State:
    """Returns the model's `state_dict` from a state that `read_state` has read."""
    return saved["shared"]["model"] if weights == "raw" else scored_weights(saved["shared"])


@contextmanager
def naming_misfits(source: str) -> Iterator[None]:
    """Turns the error of a `load_state_dict` inside it into a short `UsageError` that names `source`."""
    try:
        yield
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:3]]
        raise UsageError(
            "\n".join([f"The weights of {source} do not fit the model's settings:", *problems])
        ) from error
