"""Waiting for checkpoints beside a live run, and what the run must keep for those who wait."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, write_json
from steadytrain.files.locks import Lock
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.folder import RunFolder

POLL_SECONDS = 0.1


@dataclass
class _Plan:
    """Which checkpoints a watcher wants, and which it has seen."""

    name: str
    latest_only: bool
    every: int
    done: list[str]  # the checksums of the checkpoints that it has seen

    def waiting(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Returns the checkpoints that the watcher has yet to see, oldest first."""
        waiting: list[Checkpoint] = []
        for checkpoint in checkpoints:
            if self.name in checkpoint.scored_splits or checkpoint.checksum in self.done:
                waiting = [] if self.latest_only else waiting
            elif checkpoint.step % self.every == 0:
                waiting.append(checkpoint)
        return waiting


class Watch:
    """Iterates over a run's new checkpoints. It holds a lock, by which the run knows that the watcher is alive."""

    def __init__(self, folder: RunFolder, plan: _Plan) -> None:
        self._folder, self._plan = folder, plan
        self._in_hand: list[str] = []
        self._lock = Lock(folder.watch / plan.name / ".lock")
        if not self._lock.acquire():
            raise UsageError(f"Another process is already watching {folder.path} as '{plan.name}'.")
        self._announce()

    def _announce(self) -> None:
        write_json(self._folder.watch / self._plan.name / "plan.json", asdict(self._plan))

    def __iter__(self) -> Iterator[Checkpoint]:
        return self

    def __next__(self) -> Checkpoint:
        kept = {checkpoint.checksum for checkpoint in list_checkpoints(self._folder)}
        self._plan.done = [checksum for checksum in self._plan.done + self._in_hand if checksum in kept]
        self._announce()
        while True:
            # The lock is read before the listing, so that a checkpoint written as the run ends is not missed.
            training = self._folder.lock.is_held()
            if waiting := self._plan.waiting(list_checkpoints(self._folder)):
                checkpoint = waiting[-1 if self._plan.latest_only else 0]
                self._in_hand = [checkpoint.checksum]
                return checkpoint
            if not training:
                self._lock.release()
                raise StopIteration
            time.sleep(POLL_SECONDS)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    __del__ = __exit__


def new_checkpoints(
    run: Path | str, *, latest_only: bool = False, every: int = 1, name: str = "python", trust: bool = False
) -> Watch:
    """Iterates over whole checkpoints as they appear, and ends when no process is training the run.

    The run does not prune a checkpoint until the loop has moved past it. `latest_only` skips to the newest, and
    `every` keeps only the steps that it divides. Loops on one run at one time need different names.
    """
    return Watch(RunFolder.existing(run, trust), _Plan(name, latest_only, every, []))


def pending_steps(folder: RunFolder, checkpoints: Sequence[Checkpoint]) -> set[int]:
    """Returns the steps that live watchers have yet to see. A dead watcher has no lock, and holds nothing back."""
    steps = set()
    for path in folder.watch.glob("*/plan.json"):
        if Lock(path.with_name(".lock")).is_held():
            with suppress(OSError, ValueError):
                steps |= {checkpoint.step for checkpoint in _Plan(**read_json(path)).waiting(checkpoints)}
    return steps
