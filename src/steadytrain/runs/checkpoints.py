"""When checkpoints are written, in the background, and which are kept."""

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

_SECONDS_BETWEEN_LOOKS = 1.0  # at whether the folder is still there
_SECONDS_WORTH_SAVING = 60.0
# Pruning reads every manifest and lists them all in run.json. With more than a few, it gets this share of the time.
_FEW, _PRUNING_SHARE = 32, 0.01


@dataclass(kw_only=True)
class Checkpoints(Ranks):
    """Saves states, finds them again, and prunes all but the last and the best."""

    folder: RunFolder
    processes: Processes = field(default_factory=Processes)
    every_steps: Count | None = None
    every_minutes: Positive | None = 10.0
    every_epochs: Count | None = 1
    keep_last: Count = 2
    keep_best: Natural = 1
    metric: str = "val/loss"
    mode: Mode | None = None

    def __post_init__(self) -> None:
        self.criterion = Criterion(self.metric, mode_for(self.metric, self.mode))
        self._writers = self.processes.another()
        # A new thread starts on GPU 0, where torch's saving of shards would give every process a context.
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # -1 sets none
        self._thread = ThreadPoolExecutor(1, "checkpoint", torch.cuda.set_device, (gpu,))
        self._writing: Future[None] | None = None
        self._saved_at = self._looked_at = time.monotonic()
        self._known: list[Checkpoint] = []  # those that the last pruning kept, and those saved since
        self._next_pruning = 0.0
        self._put_off: Callable[[], None] | None = None

    def is_due(self, step: int) -> bool:
        """Also reports a failed write."""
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
        if self.every_epochs and (epoch + 1) % self.every_epochs == 0:
            return True
        return self.is_among_best(epoch, step, metrics)

    def has_much_to_lose(self) -> bool:
        """Whether a crash now would cost the whole run, or more than a minute of it."""
        self.wait()
        is_stale = time.monotonic() - self._saved_at > _SECONDS_WORTH_SAVING
        return is_stale or not step_folders(self.folder.checkpoints)

    def is_among_best(self, epoch: int, step: int, metrics: Scalars) -> bool:
        """Whether a checkpoint with these metrics would be kept for them."""
        if math.isnan(self.criterion.score(metrics)):
            return False
        self.wait()
        candidate = Checkpoint(self.folder.path, step, epoch, dict(metrics))
        known = self._known if len(self._known) > _FEW else list_checkpoints(self.folder)
        earlier = [checkpoint for checkpoint in known if checkpoint.step < step]
        return any(one is candidate for one in self._best_of([*earlier, candidate]))

    def _best_of(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        return self.criterion.rank(checkpoints)[: self.keep_best]

    def save(
        self,
        state: State,
        summary: dict[str, Any],
        before: Callable[[], None],
        rollback_steps: Sequence[int] = (),
    ) -> None:
        """Returns at once; `state` must be a copy. What is best up to each rollback step is kept too."""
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
        """What marks a manifest as written since this start of this run."""
        origins = self.processes.is_main and self.folder.record().origins
        return {"origin": origins[-1]} if origins else {}

    def wait(self) -> None:
        pending, self._writing = self._writing, None
        try:
            if pending is not None:
                pending.result()
        except WriteError:
            if not self.folder.is_lost():  # `check_folder` reports that, and the state is saved anew
                raise

    def check_folder(self) -> None:
        """Waits for the write in hand. Every process must call this."""
        self.wait()
        if self.processes.any(self.folder.is_lost()):
            raise FolderLost

    def close(self) -> None:
        self._thread.shutdown()
        if self._put_off and not self.folder.is_lost():
            with suppress(WriteError):  # the checkpoints are whole, and the next start prunes
                self._put_off()

    def _discard_after(self, step: int) -> None:
        """Later ones exist only after a rollback, and are the abandoned stretch."""
        with writing(self.folder.checkpoints):
            for later, path in reversed(step_folders(self.folder.checkpoints).items()):
                if later > step:
                    self.folder.check_is_ours()  # after the listing, which may show a new owner's
                    storage.remove(path)

    def prune(self, rollback_steps: Sequence[int] = (), **progress: Any) -> None:
        """`progress` goes to run.json in the same write as the list, so that no kill leaves the two at odds."""
        checkpoints = list_checkpoints(self.folder)
        # Each of these may yet become the whole history: by a rollback, or by extending a run cut short.
        histories = [checkpoints, [one for one in checkpoints if not one.cut_short]]
        histories += [[one for one in checkpoints if one.step <= step] for step in rollback_steps]
        best = [one for history in histories for one in self._best_of(history)]
        kept = {one.step for one in (*checkpoints[-self.keep_last :], *best)} | pending_steps(
            self.folder, checkpoints
        )
        self._known = listed = [one for one in checkpoints if one.step in kept]
        self.folder.update(
            checkpoints=[{"step": one.step, "epoch": one.epoch, "metrics": one.metrics} for one in listed],
            **progress,
        )
        with writing(self.folder.checkpoints):
            for checkpoint in checkpoints:
                if checkpoint.step not in kept:
                    storage.remove(checkpoint.path)

    def ranked(self) -> list[Checkpoint]:
        return self.criterion.rank(list_checkpoints(self.folder))

    def best_record(self) -> Best | None:
        """The best of the kept checkpoints."""
        ranked = self.ranked()
        return self.criterion.best_with(None, ranked[0].metrics, ranked[0].step) if ranked else None

    def wait_for_watchers(self, should_stop: Callable[[], bool]) -> bool:
        """Until they have scored every checkpoint. False if it was told to stop first."""
        while pending_steps(self.folder, list_checkpoints(self.folder)):
            if should_stop():
                return False
            time.sleep(POLL_SECONDS)
        return True

    def choose_for_test(self) -> Checkpoint:
        """The best that is undamaged, or else the last."""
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
        """The newest sound state, or None if the run has never saved one."""
        step = self.processes.on_main(self._find_latest)
        if step is None:
            return None
        return storage.read_state(self.folder.checkpoints / step_name(step), lazily=True)

    def _find_latest(self) -> int | None:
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
