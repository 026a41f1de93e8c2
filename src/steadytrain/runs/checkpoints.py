"""When checkpoints are written, in the background, and which are kept."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from steadytrain.contracts import Scalars, State
from steadytrain.errors import UsageError, WriteError
from steadytrain.files import writing
from steadytrain.processes import Processes
from steadytrain.runs import storage
from steadytrain.runs.catalog import Checkpoint, list_checkpoints, rank
from steadytrain.runs.folder import FolderLost, RunFolder, step_folders, step_name
from steadytrain.runs.watching import pending_steps
from steadytrain.values import Count, Mode, Natural, Positive

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1.0  # at whether the folder is still there


@dataclass(kw_only=True)
class Checkpoints:
    folder: RunFolder
    processes: Processes = field(default_factory=Processes)
    every_steps: Count | None = None
    every_minutes: Positive | None = 10.0
    every_epochs: Count | None = 1
    keep_last: Count = 2
    keep_best: Natural = 1
    metric: str = "val/loss"
    mode: Mode = "min"

    def __post_init__(self) -> None:
        self._writers = self.processes.another()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = self._looked_at = time.monotonic()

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
        self.wait()
        candidate = Checkpoint(self.folder.path, step, epoch, dict(metrics))
        earlier = [checkpoint for checkpoint in list_checkpoints(self.folder) if checkpoint.step < step]
        return any(
            one is candidate for one in rank([*earlier, candidate], self.metric, self.mode)[: self.keep_best]
        )

    def is_better(self, value: float, than: float | None) -> bool:
        if math.isnan(value) or than is None:
            return not math.isnan(value)
        return value < than if self.mode == "min" else value > than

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

        def write() -> None:
            before()
            storage.write_state(
                self.folder.checkpoints / step_name(summary["step"]), state, summary, self._writers
            )
            if self.processes.is_main:
                self._discard_after(summary["step"])
                self.prune(rollback_steps)
                self.folder.update(step=summary["step"], epoch=summary["epoch"], best=summary["best"])

        self._writing = self._thread.submit(write)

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

    def _discard_after(self, step: int) -> None:
        """Later ones exist only after a rollback, and are the abandoned stretch."""
        with writing(self.folder.checkpoints):
            for later, path in reversed(step_folders(self.folder.checkpoints).items()):
                if later > step:
                    storage.remove(path)

    def prune(self, rollback_steps: Sequence[int] = ()) -> None:
        checkpoints = list_checkpoints(self.folder)
        # Each of these may yet become the whole history: by a rollback, or by extending a run cut short.
        histories = [checkpoints, [one for one in checkpoints if not one.cut_short]]
        histories += [[one for one in checkpoints if one.step <= step] for step in rollback_steps]
        best = [
            one for history in histories for one in rank(history, self.metric, self.mode)[: self.keep_best]
        ]
        kept = {one.step for one in (*checkpoints[-self.keep_last :], *best)} | pending_steps(
            self.folder, checkpoints
        )
        listed = [one for one in checkpoints if one.step in kept]
        self.folder.update(
            checkpoints=[{"step": one.step, "epoch": one.epoch, "metrics": one.metrics} for one in listed]
        )
        with writing(self.folder.checkpoints):
            for checkpoint in checkpoints:
                if checkpoint.step not in kept:
                    storage.remove(checkpoint.path)

    def ranked(self) -> list[Checkpoint]:
        return rank(list_checkpoints(self.folder), self.metric, self.mode)

    def best_record(self) -> dict[str, Any] | None:
        """The best of the kept checkpoints, as run.json has it."""
        for best in self.ranked():
            return {"metric": self.metric, "value": best.metrics[self.metric], "step": best.step}
        return None

    def load_latest(self) -> State | None:
        """The newest sound state, or None if the run has never saved one."""
        step = self.processes.on_main(self._find_latest)
        return None if step is None else storage.read_state(self.folder.checkpoints / step_name(step))

    def _find_latest(self) -> int | None:
        storage.recover(self.folder.checkpoints)
        damaged: dict[Any, storage.DamagedError] = {}
        for step, path in reversed(step_folders(self.folder.checkpoints).items()):
            try:
                storage.verify(path)
            except storage.DamagedError as error:
                damaged[path] = error
                continue
            for bad, problem in damaged.items():
                aside = bad.with_name(f"damaged_{bad.name}_{time.time_ns()}")
                log.warning("%s It is set aside as %s; going on from step %d.", problem, aside.name, step)
                bad.rename(aside)
            return step
        if damaged or self.folder.record().get("checkpoints"):
            problems = "\n".join(map(str, damaged.values())) or "Those that run.json lists are missing."
            raise UsageError(
                f"{self.folder.path} has no sound checkpoint.\n{problems}\n"
                "Restore one from a copy, or start again with another run_dir."
            )
        return None
