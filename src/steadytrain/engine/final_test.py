"""The test of the best weights, once a run has ended."""

import logging
from itertools import islice
from typing import TYPE_CHECKING

from steadytrain.boundary.packing import copied
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.evaluation import Evaluation
from steadytrain.engine.state import load_for_scoring
from steadytrain.runs import storage
from steadytrain.runs.catalog import Checkpoint

if TYPE_CHECKING:
    from steadytrain.engine.trainer import Trainer

log = logging.getLogger(__name__)


def score_test_split(trainer: "Trainer") -> dict[str, float] | None:
    """Leaves the tested weights in the model. None if a signal came first."""
    checkpoints, parallel, should_stop = trainer.checkpoints, trainer.parallel, trainer.signals.any
    processes = parallel.processes
    if not (trainer.validate or processes.on_main(lambda: checkpoints.wait_for_watchers(should_stop))):
        return None
    processes.on_main(checkpoints.prune)
    if not (trainer.test and "test" in trainer.data.splits):
        return {}
    chosen = processes.on_main(checkpoints.choose_for_test)
    evaluation = run_test(trainer, chosen)
    if evaluation is None:
        return None
    shown = ", ".join(f"{tag} {value:.5g}" for tag, value in evaluation.metrics.items())
    is_best = trainer.best is not None and trainer.best["step"] == chosen.step
    which = f", the best by {checkpoints.metric}" if is_best else ""
    log.info("Test of the weights of step %d%s: %s", chosen.step, which, shown)
    trainer.tested_step = chosen.step
    return evaluation.metrics


def run_test(trainer: "Trainer", chosen: Checkpoint) -> Evaluation | None:
    task, shard = trainer.parallel.task, trainer.parallel.processes.shard
    final_task, final_attributes = copied(task.state_dict()), copied(trainer.attributes.state_dict())
    load_scored(trainer, chosen)
    stream = trainer.streams["test"] = trainer.data.stream("test", trainer.seed, shard)
    batches = islice(stream.one_pass(), trainer.validation.limits["test"])
    evaluation = trainer.evaluator.run("test", batches, should_stop=trainer.signals.any)
    trainer.attributes.load_state_dict(final_attributes)
    task.load_state_dict(final_task)
    return evaluation


def load_scored(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    """Puts into the model and the task all that the checkpoint's validation saw."""
    parallel, saved = trainer.parallel, storage.read_state(checkpoint.path, lazily=True)
    model, task = parallel.model, parallel.task
    weights = storage.scored_weights(saved["shared"])
    load_for_scoring(model, task, trainer.attributes, saved, weights, parallel.processes.rank)
    apply_attributes(storage.read_manifest(checkpoint.path)["attributes"], model=model, task=task)
