"""Scores saved checkpoints: the best one on the test split, and the best ones again after the code has changed."""

import logging
import math
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from steadytrain.contracts.metrics import is_step_tag
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.evaluation import Evaluation
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import DamagedError
from steadytrain.runs import storage
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.state.packing import copied
from steadytrain.state.train_state import load_for_scoring

log = logging.getLogger(__name__)

_ROUNDING = 1e-5  # Reordered arithmetic moves a score by less than this.


class TestScores(NamedTuple):
    """The metrics of the test split, and the step whose weights gave them. Both are empty without a test."""

    step: int | None
    metrics: dict[str, float]


def score_test_split(trainer: Trainer) -> TestScores | None:
    """Tests the best checkpoint, and leaves its weights in the model. Returns None if a signal comes first."""
    checkpoints, on_main = trainer.checkpoints, trainer.processes.on_main
    should_stop = trainer.requests.signals.any
    # Without validation of its own, the run learns from `steadytrain watch` which checkpoint is best.
    if not (trainer.validator.is_on or on_main(lambda: checkpoints.wait_for_watchers(should_stop))):
        return None
    on_main(checkpoints.prune)
    if not (trainer.config.test and "test" in trainer.data.splits):
        return TestScores(None, {})
    chosen = on_main(checkpoints.choose_for_test)
    if (evaluation := run_test(trainer, chosen)) is None:
        return None
    shown = ", ".join(f"{tag} {value:.5g}" for tag, value in evaluation.metrics.items())
    best = trainer.checkpointer.best
    which = f", the best by {checkpoints.metric}" if best and best["step"] == chosen.step else ""
    log.info("Test of the weights of step %d%s: %s", chosen.step, which, shown)
    return TestScores(chosen.step, evaluation.metrics)


def run_test(trainer: Trainer, checkpoint: Checkpoint) -> Evaluation | None:
    """Loads a checkpoint's scored weights, and makes one pass over the test split."""
    task_state, attributes = copied(trainer.task.state_dict()), copied(trainer.attributes.state_dict())
    _load_scored(trainer, checkpoint)
    with closing(trainer.data.stream("test", trainer.seed, trainer.processes.shard)) as stream:
        batches = islice(stream.one_pass(), trainer.config.batch_limits()["test"])
        evaluation = trainer.evaluator.run("test", batches, should_stop=trainer.requests.signals.any)
    trainer.attributes.load_state_dict(attributes)
    trainer.task.load_state_dict(task_state)
    return evaluation


def _load_scored(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Puts into the model and the task all that the checkpoint's validation saw."""
    model, task, saved = trainer.model, trainer.task, storage.read_state(checkpoint.path, lazily=True)
    weights = storage.scored_weights(saved["shared"])
    load_for_scoring(model, task, trainer.attributes, saved, weights, trainer.processes.rank)
    apply_attributes(storage.read_manifest(checkpoint.path)["attributes"], model=model, task=task)


def rescore(trainer: Trainer) -> dict[str, Any] | None:
    """Validates the best checkpoint with today's code. If its score has moved, returns the contents of rescored.json.

    This leaves other weights in the model, so load the run's state again afterwards.
    """
    checkpoints, processes = trainer.checkpoints, trainer.processes
    metric, ranked, step = checkpoints.metric, processes.on_main(checkpoints.ranked), trainer.progress.step
    first = _validate(trainer, ranked[0]) if ranked else {}
    if metric not in first:
        if trainer.checkpointer.best:
            log.warning(
                "No validation gives %s again, so its best stands unchecked for the new code.", metric
            )
        return None
    if math.isclose(first[metric], ranked[0].metrics[metric], rel_tol=_ROUNDING):
        return None
    log.warning(
        "The %s of %.6g at step %d is withdrawn: the new code gives %.6g for those weights.",
        *(metric, ranked[0].metrics[metric], ranked[0].step, first[metric]),
    )
    kept = processes.on_main(lambda: list_checkpoints(checkpoints.folder))
    metrics: dict[str, dict[str, float]] = {checkpoint.checksum: {} for checkpoint in kept}
    competing = [checkpoint for checkpoint in ranked if not checkpoint.cut_short or is_step_tag(metric)]
    for checkpoint in competing[: max(1, checkpoints.keep_best)]:
        metrics[checkpoint.checksum] = first if checkpoint is ranked[0] else _validate(trainer, checkpoint)
    return {"step": step, "metrics": metrics}


def _validate(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, float]:
    try:
        _load_scored(trainer, checkpoint)
    except DamagedError:
        return {}
    evaluation = trainer.validator.score_as_loaded(by_step=is_step_tag(trainer.checkpoints.metric))
    return evaluation.metrics if evaluation else {}
