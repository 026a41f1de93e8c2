"""Saves the last whole step after an error."""

import gc
import logging
import time
import traceback
from typing import TYPE_CHECKING

from steadytrain.contracts import State
from steadytrain.errors import describe_error

if TYPE_CHECKING:
    from steadytrain.engine.trainer import Trainer

log = logging.getLogger(__name__)

_RERUN_SECONDS = 60.0


def save_last_whole_step(trainer: "Trainer", failure: Exception) -> None:
    """It raises nothing, since the first error is the one to report."""
    try:
        is_whole = trainer.progress.step > 0 and (trainer.failed_between_steps or _rerun(trainer, failure))
        if is_whole and trainer.weights_are_finite():
            trainer.save()
            trainer.checkpoints.check_folder()  # no process may leave before the write is done
    except Exception as error:
        log.warning("The last whole step could not be saved: %s", describe_error(error))


def _rerun(trainer: "Trainer", failure: Exception) -> bool:
    """Half a step has moved generators, buffers and perhaps weights, so this starts from the latest state in memory."""
    progress, last = trainer.progress, trainer.progress.step
    states = dict(trainer.recorder.ring.states)
    if trainer.last_saved:
        if (saved_step := trainer.last_saved["shared"]["progress"]["step"]) == last:
            return False
        states[saved_step] = trainer.last_saved
    if not states or trainer.parallel.processes.count > 1:  # other processes are waiting inside the step
        return False
    start, deadline = max(states), time.monotonic() + _RERUN_SECONDS
    log.info("An error has ended the run. Rerunning from step %d, to save step %d.", start, last)
    _release_failed_step(trainer, failure)
    try:
        return _run_to(trainer, states[start], last, deadline)
    except Exception as again:  # the error has come back; all before it is sound
        _release_failed_step(trainer, again)
        return _run_to(trainer, states[start], min(progress.step, last - 1), deadline)


def _release_failed_step(trainer: "Trainer", failure: BaseException | None) -> None:
    """Frees the activations that a traceback's frames hold. After running out of memory, the rerun needs that room."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
    trainer.parallel.model.zero_grad()
    gc.collect()


def _run_to(trainer: "Trainer", state: State, step: int, deadline: float) -> bool:
    trainer.requests.queue.clear()
    trainer.requests.pause = None
    trainer.restore(state)
    trainer.rewind_metrics()
    while trainer.progress.step < step and time.monotonic() < deadline:
        if trainer.requests.pause or trainer.at_limit():
            break
        if trainer.advance():
            return False
    return trainer.progress.step > 0
