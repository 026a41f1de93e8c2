"""The life around the loop: `prepare`, `fit` and `close`, and saving the last whole step after an error."""

import gc
import logging
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from steadytrain.contracts import RunFinished, RunStarted, State
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.preflight import preflight
from steadytrain.engine.requests import Outcome
from steadytrain.engine.scoring import TestScores, score_test_split
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import WriteError, describe_error
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.runs.folder import FolderLost
from steadytrain.runs.record import FINISHED

log = logging.getLogger(__name__)

_SALVAGE_SECONDS = 60.0


class FitResult(NamedTuple):
    """How a run ended, and what its best weights scored on the test split."""

    outcome: Outcome
    test: TestScores = TestScores(None, {})


def prepare(trainer: Trainer) -> None:
    """Loads the latest checkpoint and rehearses a step, so that mistakes show before anything is written."""
    trainer.checkpointer.load_latest()
    preflight(trainer)


def fit(
    trainer: Trainer,
    until: int | None = None,
    validated: bool = True,
    *,
    clock_start: float | None = None,
    before_saving: Callable[[], None] = lambda: None,
    at_pause: Callable[[], None] = lambda: None,
) -> FitResult:
    """Runs a prepared trainer while it writes to its folder, and tests the best weights if the run finishes.

    `until` and `validated` are those of `Trainer.run`. `at_pause` is called once that step is saved.
    `clock_start` is when a time limit starts, if that is not the start of the process.
    """
    checkpoints, result = trainer.checkpoints, FitResult(Outcome("failed"))
    reopen(trainer)
    trainer.requests.signals.defer()
    trainer.checkpointer.start_saving(before_saving)
    trainer.recorder.keep_incidents_in(checkpoints.folder, trainer.progress.step)
    if trainer.policies.listen_to("step_values"):
        trainer.recorder.recall_layers(checkpoints.folder)
    try:
        start_policies(trainer, clock_start)
        try:
            outcome = trainer.run(until, validated) or _pause(trainer, at_pause)
        except Exception as error:
            if not isinstance(error, WriteError | FolderLost):
                _save_last_whole_step(trainer, error)
            raise
        trainer.recorder.close_incident()
        checkpoints.wait()
        if outcome.status != "diverged":  # A diverged state is not worth saving.
            checkpoints.check_folder()
            trainer.frozen.mend()
        if outcome.status not in FINISHED:
            result = FitResult(outcome)
        elif test := score_test_split(trainer):
            result = FitResult(outcome, test)
        else:  # A signal has cut the test off.
            trainer.requests.agree()
            result = FitResult(trainer.requests.pause or outcome)
        return result
    finally:
        finish_policies(trainer, result.outcome.status)
        final_metrics = trainer.progress.latest_metrics | result.test.metrics
        trainer.metrics_log.trackers.close(result.outcome.status, final_metrics)


def _pause(trainer: Trainer, at_pause: Callable[[], None]) -> Outcome:
    """Saves a run that has reached `until`, or ends it if that is its last step."""
    if trainer.at_limit():
        return trainer.finish()
    trainer.checkpointer.save()
    at_pause()
    return trainer.requests.pause or Outcome("paused")


def reopen(trainer: Trainer) -> None:
    """Takes back the ending of a loaded state, if the config now lets the run go on."""
    progress = trainer.progress
    if progress.stop_revision != trainer.requests.revision:  # A policy stopped it under another config.
        progress.withdraw_stop()
    if progress.is_cut_short and not trainer.at_limit():
        progress.reopen_epoch()


def start_policies(trainer: Trainer, clock_start: float | None = None) -> None:
    """Emits `run_started`, and gives the recorder the state that this process starts from."""
    progress, device = trainer.progress, trainer.parallel.device
    event = RunStarted(
        progress.step,
        progress.epoch,
        trainer.total_steps,
        trainer.max_epochs,
        trainer.checkpoints.folder.path,
        device,
        trainer.processes.is_main,
        clock_start,
        trainer.config.compile,
    )
    # This event comes again at every resume, so what a policy draws or sets up in it must not change the run.
    with generators_preserved(device), trainer.attributes.setting_up():
        trainer.policies.emit("run_started", event, progress.scalars)
    trainer.recorder.snapshot_if_due(progress.step, trainer.checkpointer.live_state, first=True)


def finish_policies(trainer: Trainer, status: str) -> None:
    """Emits `run_finished`."""
    progress = trainer.progress
    trainer.policies.emit("run_finished", RunFinished(progress.step, progress.latest_epoch, status), {})


def close(trainer: Trainer) -> None:
    """Ends the trainer's threads and workers, and closes its files."""
    trainer.checkpointer.close()
    for stream in (trainer.stream, *trainer.validator.streams.values()):
        stream.close()
    trainer.recorder.close()
    # Policies may have driven attributes of the task and the update, which `fit`'s caller may use again. This resets
    # them. The model's are left, since they belong with its trained weights.
    apply_attributes(trainer.bindings.undriven, task=trainer.task, update=trainer.step.update)


# After an error


def _save_last_whole_step(trainer: Trainer, failure: Exception) -> None:
    """Saves what can be saved. It raises nothing, since the first error is the one to report."""
    try:
        is_between_steps = trainer.fetch_failed_cleanly or trainer.validator.has_failed
        is_whole = trainer.progress.step > 0 and (is_between_steps or _rerun_to_last_step(trainer, failure))
        if is_whole and trainer.checkpointer.weights_are_finite():
            trainer.checkpointer.save()
            trainer.checkpoints.check_folder()  # No process may leave before the write is done.
    except Exception as error:
        log.warning("The last whole step could not be saved: %s", describe_error(error))


def _rerun_to_last_step(trainer: Trainer, failure: Exception) -> bool:
    """Brings the trainer back to the end of its last whole step, and returns whether there is something to save.

    The failed step has moved generators, buffers and perhaps weights, so this reruns from the latest state in memory.
    """
    progress, last = trainer.progress, trainer.progress.step
    states = dict(trainer.recorder.ring.states)
    if saved := trainer.checkpointer.last_saved:
        if (saved_step := saved["shared"]["progress"]["step"]) == last:
            return False
        states[saved_step] = saved
    if not states or trainer.processes.count > 1:  # The other processes are waiting inside the step.
        return False
    start, deadline = max(states), time.monotonic() + _SALVAGE_SECONDS
    log.info("An error has ended the run. Rerunning from step %d, to save step %d.", start, last)
    _release_failed_step(trainer, failure)
    try:
        return _run_from(trainer, states[start], last, deadline)
    except Exception as again:  # The error has come back, and all before it is sound.
        _release_failed_step(trainer, again)
        return _run_from(trainer, states[start], min(progress.step, last - 1), deadline)


def _release_failed_step(trainer: Trainer, failure: BaseException | None) -> None:
    """Frees the activations that a traceback's frames hold. After running out of memory, the rerun needs that room."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
    trainer.model.zero_grad()
    gc.collect()


def _run_from(trainer: Trainer, state: State, step: int, deadline: float) -> bool:
    """Restores the state and runs towards the step. Returns whether it has come to a state that is worth saving."""
    progress = trainer.progress
    trainer.requests.clear()
    trainer.checkpointer.restore(state)
    trainer.checkpointer.rewind_metrics()
    while progress.step < step and time.monotonic() < deadline and not trainer.at_limit():
        if outcome := trainer.run(progress.step + 1, validated=False):
            return outcome.status != "diverged"
    return progress.step > 0
