"""Choosing a checkpoint of a run, and reading its weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from steadytrain.app.saved_config import read_config
from steadytrain.contracts import State
from steadytrain.errors import DamagedError, UsageError
from steadytrain.runs import RunFolder
from steadytrain.runs.best import Criterion
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.folder import step_folders
from steadytrain.runs.storage import read_manifest, read_state, scored_weights

log = logging.getLogger(__name__)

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
    last, best = max([checkpoints[-1].step, *unusable]), (folder.record().get("best") or {}).get("step")
    meant = {None: last if best is None else best, "best": best, "last": last}.get(which, which)
    if problem := {str(step): text for step, text in unusable.items()}.get(str(meant)):
        raise DamagedError(f"{problem} Name another checkpoint by its step: {steps}.")
    if which in (None, "best"):
        config = read_config(folder.standing_config)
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
