"""The test of the best weights, once training has ended."""

import logging
import time

from steadytrain.contracts import BatchStream
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.hyperparameters import apply_attributes
from steadytrain.engine.signals import Signals
from steadytrain.engine.state import Registry
from steadytrain.errors import UsageError
from steadytrain.runs import storage
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.watching import POLL_SECONDS, pending_steps

log = logging.getLogger(__name__)


def test_best(
    checkpoints: Checkpoints,
    registry: Registry,
    evaluator: Evaluator,
    stream: BatchStream | None,
    signals: Signals,
    wait_for_watcher: bool,
) -> dict[str, float] | None:
    """Leaves the tested weights in the model. None if a signal came first."""

    def settle() -> Checkpoint | None:
        folder = checkpoints.folder
        while wait_for_watcher and pending_steps(folder, list_checkpoints(folder)):
            if signals.any():
                return None
            time.sleep(POLL_SECONDS)
        checkpoints.prune()
        return _first_sound(checkpoints) if stream else list_checkpoints(folder)[-1]

    chosen = checkpoints.processes.on_main(settle)
    if chosen is None:
        return None
    if stream is None:
        return {}
    registry.load_weights(storage.scored_weights(storage.read_state(chosen.path)["shared"]))
    apply_attributes(
        storage.read_manifest(chosen.path)["attributes"], evaluator.parallel.model, evaluator.parallel.task
    )
    evaluation = evaluator.run("test", stream.one_pass(), should_stop=signals.any)
    if evaluation is None:
        return None
    shown = ", ".join(f"{tag} {value:.5g}" for tag, value in evaluation.metrics.items())
    log.info("Test of the weights of step %d: %s", chosen.step, shown)
    return evaluation.metrics


def _first_sound(checkpoints: Checkpoints) -> Checkpoint:
    ranked = checkpoints.ranked()
    if not ranked or not checkpoints.keep_best:
        log.warning("No checkpoint is kept as the best by %s; the test uses the last.", checkpoints.metric)
        ranked = []
    for candidate in [*ranked, *list_checkpoints(checkpoints.folder)[-1:]]:
        try:
            storage.verify(candidate.path)
        except storage.DamagedError as error:
            log.warning("%s The test uses the next best.", error)
        else:
            return candidate
    raise UsageError(f"{checkpoints.folder.path} has no sound checkpoint to test.")
