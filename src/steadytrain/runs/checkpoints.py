"""Decides when a run saves a checkpoint and which ones it keeps, and writes them in the background.

It also chooses the two checkpoints that a run loads itself: `load_latest` for a resume, and `choose_for_test` for
the final test. best.py defines which is the best, and chooses for the tools. storage.py has the format on disk.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from steadytrain.contracts import Scalars, State
from steadytrain.contracts.metrics import Ranks, mode_for
from steadytrain.contracts.settings import Count, Mode, Natural, Positive
from steadytrain.errors import DamagedError, UsageError, WriteError
from steadytrain.files.io import writing
from steadytrain.hardware.processes import Processes
from steadytrain.runs import storage
from steadytrain.runs.best import Criterion
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.folder import FolderLost, RunFolder, step_folders, step_name
from steadytrain.runs.record import Best
from steadytrain.runs.watching import POLL_SECONDS, pending_steps

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1.0  # between checks that the run's folder is still there
_SECONDS_WORTH_SAVING = 60.0
# Pruning reads every manifest and lists them all in run.json. With more than `_FEW` checkpoints, it is therefore
# put off, so that it takes at most `_PRUNING_SHARE` of the time.
_FEW, _PRUNING_SHARE = 32, 0.01
_SHORTEST_SPAN = 64  # steps between spaced checkpoints; fewer are soon rerun


@dataclass(kw_only=True)
class Checkpoints(Ranks):
    """Saves a run's checkpoints, and prunes all but a few. It is the config's `checkpoint` node."""

    folder: RunFolder
    processes: Processes = field(default_factory=Processes)
    # A checkpoint is due when any of these intervals is up. None turns one off.
    every_steps: Count | None = None
    every_minutes: Positive | None = 10.0
    every_epochs: Count | None = 1
    keep_last: Count = 2
    keep_best: Natural = 1
    # Up to so many more are kept, spread over the run, so that no rerun need begin at its start.
    keep_spaced: Natural = 4
    spaced_megabytes: Positive = 1024.0  # the most that those may take together
    metric: str = "val/loss"  # which decides the best
    mode: Mode | None = None  # "min" or "max"; by default, the metric's own direction

    def __post_init__(self) -> None:
        self.criterion = Criterion(self.metric, mode_for(self.metric, self.mode))
        # The writing thread needs a process group of its own, since the training thread's collectives go on.
        self._writers = self.processes.another()
        # A new thread starts on GPU 0, where torch's saving of shards would give every process a context.
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # -1 sets none
        self._thread = ThreadPoolExecutor(1, "checkpoint", torch.cuda.set_device, (gpu,))
        self._writing: Future[None] | None = None
        self._saved_at = self._looked_at = time.monotonic()
        self._known: list[Checkpoint] = []  # what the last pruning kept, and what was saved since
        self._next_pruning = 0.0
        self._put_off: Callable[[], None] | None = None  # a pruning that `close` must still do

    # When to save

    def is_due(self, step: int) -> bool:
        """Returns whether to save after this step, and raises the error of a background write that has failed.

        A lost folder makes a save due too, since saving is what notices the loss and rescues the state.
        """
        if self._writing is not None and self._writing.done():
            self.wait()
        if self.every_steps and step % self.every_steps == 0:
            return True
        now = time.monotonic()
        if now - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._looked_at = now
            if self.folder.is_lost():
                return True
        return self.every_minutes is not None and now - self._saved_at >= 60 * self.every_minutes

    def is_due_after_epoch(self, epoch: int, step: int, metrics: Scalars) -> bool:
        """Returns whether to save after an epoch: `every_epochs` says so, or its metrics are among the best."""
        if self.every_epochs and (epoch + 1) % self.every_epochs == 0:
            return True
        return self.is_among_best(epoch, step, metrics)

    def has_much_to_lose(self) -> bool:
        """Returns whether a crash now would cost the whole run, or more than a minute of it."""
        self.wait()
        is_stale = time.monotonic() - self._saved_at > _SECONDS_WORTH_SAVING
        return is_stale or not step_folders(self.folder.checkpoints)

    def is_among_best(self, epoch: int, step: int, metrics: Scalars) -> bool:
        """Returns whether a checkpoint with these metrics would be one of the `keep_best` best."""
        if math.isnan(self.criterion.score(metrics)):
            return False
        self.wait()
        candidate = Checkpoint(self.folder.path, step, epoch, dict(metrics))
        known = self._known if len(self._known) > _FEW else list_checkpoints(self.folder)
        earlier = [checkpoint for checkpoint in known if checkpoint.step < step]
        return any(checkpoint is candidate for checkpoint in self._best_of([*earlier, candidate]))

    def _best_of(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        return self.criterion.rank(checkpoints)[: self.keep_best]

    # Saving and pruning

    def save(
        self,
        state: State,
        summary: dict[str, Any],
        before: Callable[[], None],
        rollback_steps: Sequence[int] = (),
    ) -> None:
        """Starts to write a checkpoint, and then to prune, in the background. Every process must call this.

        `state` must be a copy, since training goes on meanwhile. `summary` goes into the manifest. The writing
        thread calls `before` first. `rollback_steps` are passed on to `prune`.
        """
        self.wait()
        self._saved_at = time.monotonic()

        step, epoch = summary["step"], summary["epoch"]
        path = self.folder.checkpoints / step_name(step)

        def tidy() -> None:
            started, self._put_off = time.monotonic(), None
            self._discard_after(step)
            self.prune(rollback_steps, step=step, epoch=epoch, best=summary["best"])
            self._next_pruning = started + (time.monotonic() - started) / _PRUNING_SHARE

        def write() -> None:
            before()
            storage.write_state(path, state, summary | self._origin, self._writers, self.folder.check_is_ours)
            if not self.processes.is_main:
                return
            if (
                len(self._known) > _FEW
                and self._known[-1].step < step
                and time.monotonic() < self._next_pruning
            ):
                self._known.append(Checkpoint(path, step, epoch, summary["metrics"], summary["cut_short"]))
                self._put_off = tidy
            else:
                tidy()

        self._writing = self._thread.submit(write)

    @cached_property
    def _origin(self) -> dict[str, str]:
        """The manifest's entry that ties a checkpoint to this start of this run."""
        origins = self.processes.is_main and self.folder.record().origins
        return {"origin": origins[-1]} if origins else {}

    def wait(self) -> None:
        """Waits for the background write, if there is one, and raises its error."""
        pending, self._writing = self._writing, None
        try:
            if pending is not None:
                pending.result()
        except WriteError:
            if not self.folder.is_lost():  # `check_folder` reports a loss, and the state is saved anew.
                raise

    def check_folder(self) -> None:
        """Waits for the write, and raises `FolderLost` if the run's folder is lost. Every process must call this."""
        self.wait()
        if self.processes.any(self.folder.is_lost()):
            raise FolderLost

    def close(self) -> None:
        """Lets the background write finish, and does any pruning that was put off."""
        self._thread.shutdown()
        if self._put_off and not self.folder.is_lost():
            with suppress(WriteError):  # The checkpoints are whole, and the next start prunes.
                self._put_off()

    def _discard_after(self, step: int) -> None:
        """Deletes the checkpoints of later steps, which exist only if a rollback has abandoned them."""
        with writing(self.folder.checkpoints):
            for later, path in reversed(step_folders(self.folder.checkpoints).items()):
                if later > step:
                    self.folder.check_is_ours()  # The listing may be of a run that has taken the path.
                    storage.remove(path)

    def prune(self, rollback_steps: Sequence[int] = (), **progress: Any) -> None:
        """Deletes all checkpoints but the last, the best, the spaced, and those that a watcher has yet to score.

        The best up to each of `rollback_steps` are kept too. The `progress` fields go to run.json in the same write
        as the list of checkpoints, so that no kill leaves the two at odds.
        """
        checkpoints = list_checkpoints(self.folder)
        # Each of these may yet become the whole history: by a rollback, or by extending a run cut short.
        histories = [checkpoints, [checkpoint for checkpoint in checkpoints if not checkpoint.cut_short]]
        histories += [
            [checkpoint for checkpoint in checkpoints if checkpoint.step <= step] for step in rollback_steps
        ]
        best = [checkpoint for history in histories for checkpoint in self._best_of(history)]
        kept = {
            checkpoint.step
            for checkpoint in (*checkpoints[-self.keep_last :], *best, *self._spaced(checkpoints))
        }
        kept |= pending_steps(self.folder, checkpoints)
        self._known = listed = [checkpoint for checkpoint in checkpoints if checkpoint.step in kept]
        self.folder.update(
            checkpoints=[
                {"step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": checkpoint.metrics}
                for checkpoint in listed
            ],
            **progress,
        )
        with writing(self.folder.checkpoints):
            for checkpoint in checkpoints:
                if checkpoint.step not in kept:
                    storage.remove(checkpoint.path)

    def _spaced(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Returns the first checkpoint of each span of steps but the first, with spans as short as the limits allow.

        The spans double in length as the run grows. So what is wanted later has always been kept.
        """
        whole = [checkpoint for checkpoint in checkpoints if not checkpoint.cut_short]
        if not (self.keep_spaced and whole and whole[-1].step >= _SHORTEST_SPAN):
            return []
        count, span = min(self.keep_spaced, self.spaced_megabytes // _megabytes(whole[-1])), _SHORTEST_SPAN
        while whole[-1].step // span > count:
            span *= 2
        firsts = {checkpoint.step // span: checkpoint for checkpoint in reversed(whole)}
        return [checkpoint for number, checkpoint in firsts.items() if number]

    # Which checkpoint the run loads

    def ranked(self) -> list[Checkpoint]:
        """Returns the checkpoints on disk that have a score, best first."""
        return self.criterion.rank(list_checkpoints(self.folder))

    def best_record(self) -> Best | None:
        """Returns the score and step of the best checkpoint on disk, in the form of run.json's `best`."""
        ranked = self.ranked()
        return self.criterion.best_with(None, ranked[0].metrics, ranked[0].step) if ranked else None

    def wait_for_watchers(self, should_stop: Callable[[], bool]) -> bool:
        """Waits until live watchers have scored their checkpoints. Returns False if `should_stop` ends the wait."""
        while pending_steps(self.folder, list_checkpoints(self.folder)):
            if should_stop():
                return False
            time.sleep(POLL_SECONDS)
        return True

    def choose_for_test(self) -> Checkpoint:
        """Returns the checkpoint that the final test scores: the best that is undamaged, or else the last."""
        ranked = self.ranked() if self.keep_best else []
        if not ranked:
            log.warning("No checkpoint is kept as the best by %s; the test uses the last.", self.metric)
        for candidate in [*ranked, *list_checkpoints(self.folder)[-1:]]:
            try:
                storage.verify(candidate.path)
            except DamagedError as error:
                log.warning("%s The test uses the next best.", error)
            else:
                return candidate
        raise UsageError(f"{self.folder.path} has no sound checkpoint to test.")

    def load_latest(self) -> State | None:
        """Returns the newest undamaged state, or None if the run has never saved. Every process must call this."""
        step = self.processes.on_main(self._find_latest)
        if step is None:
            return None
        return storage.read_state(self.folder.checkpoints / step_name(step), lazily=True)

    def _find_latest(self) -> int | None:
        """Returns the step of the newest undamaged checkpoint, and sets any newer, damaged ones aside."""
        storage.recover(self.folder.checkpoints)
        damaged: dict[Any, DamagedError] = {}
        for step, path in reversed(step_folders(self.folder.checkpoints).items()):
            try:
                storage.verify(path)
            except DamagedError as error:
                damaged[path] = error
                continue
            for bad, problem in damaged.items():
                aside = bad.with_name(f"damaged_{bad.name}_{time.time_ns()}")
                log.warning("%s It is set aside as %s; going on from step %d.", problem, aside.name, step)
                bad.rename(aside)
            return step
        if damaged or self.folder.record().checkpoints:
            problems = "\n".join(map(str, damaged.values())) or "Those that run.json lists are missing."
            raise UsageError(
                f"{self.folder.path} has no sound checkpoint.\n{problems}\n"
                "Restore one from a copy, or start again with another run_dir."
            )
        return None


def _megabytes(checkpoint: Checkpoint) -> float:
    return sum(path.stat().st_size for path in checkpoint.path.rglob("*") if path.is_file()) / 2**20
