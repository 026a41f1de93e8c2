"""Scores a run that has paused, so that a sweep can compare its jobs at any one step."""

from typing import TYPE_CHECKING

from steadytrain.boundary.packing import copied
from steadytrain.improvement import is_step_tag
from steadytrain.runs.best import Best

if TYPE_CHECKING:
    from steadytrain.engine.trainer import Trainer


def best_at_pause(trainer: "Trainer") -> Best | None:
    """The best so far, with a validation of the present weights counted in.

    The state has been saved, and nothing here is saved or logged, so the run goes on as if it had never paused.
    """
    progress, criterion = trainer.progress, trainer.checkpoints.criterion
    if not progress.step or criterion.metric in progress.metrics_now:
        return trainer.best
    trainer.checkpoints.wait()
    trainer.metrics_log.close()
    before = copied(progress.state_dict())
    try:
        if is_step_tag(criterion.metric):
            evaluation = trainer.validate_now(by_step=True)
            return criterion.best_with(progress.best, evaluation.metrics if evaluation else {}, progress.step)
        if progress.phase == "train":
            trainer.cut_epoch_short()
        return trainer.best
    finally:
        progress.load_state_dict(before)
