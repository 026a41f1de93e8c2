"""After the code has changed: whether the best score still holds, and what the best checkpoints score now."""

import copy
import logging
import math
from typing import Any

from steadytrain.engine.final_test import load_scored
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import DamagedError
from steadytrain.improvement import is_step_tag
from steadytrain.runs.catalog import Checkpoint, list_checkpoints

log = logging.getLogger(__name__)

_ROUNDING = 1e-5  # reordered arithmetic moves a score by less


def rescore(trainer: Trainer) -> dict[str, Any] | None:
    """The contents of rescored.json, if the best has moved. Load the run's state again afterwards."""
    checkpoints, processes = trainer.checkpoints, trainer.parallel.processes
    metric, ranked, step = checkpoints.metric, processes.on_main(checkpoints.ranked), trainer.progress.step
    first = _score(trainer, ranked[0]) if ranked else {}
    if metric not in first:
        if trainer.best:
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
    metrics: dict[str, dict[str, float]] = {one.checksum: {} for one in kept}
    whole = [one for one in ranked if not one.cut_short or is_step_tag(metric)]
    for one in whole[: max(1, checkpoints.keep_best)]:
        metrics[one.checksum] = first if one is ranked[0] else _score(trainer, one)
    return {"step": step, "metrics": metrics}


def _score(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, float]:
    validation = copy.copy(trainer.validation)
    # The weights that are loaded are the averages already, and the policies have not begun.
    validation.averages, validation.tell_policies, validation.samples = dict, None, 0
    try:
        load_scored(trainer, checkpoint)
    except DamagedError:
        return {}
    evaluation = validation.run(bool, by_step=is_step_tag(trainer.checkpoints.metric))
    return evaluation.metrics if evaluation else {}
