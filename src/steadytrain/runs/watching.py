"""Waiting for checkpoints beside a live run, and what the run must keep for those who wait."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.files import Lock, read_json, write_json
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.folder import RunFolder

POLL_SECONDS = 0.1


def new_checkpoints(
    run: Path | str, *, latest_only: bool = False, every: int = 1, name: str = "python"
) -> Iterator[Checkpoint]:
    """Yields whole checkpoints as they appear, and ends when no process is training the run.

    The run does not prune one until the loop has moved past it. `every` keeps the steps that it
    divides. Loops on one run at one time need different names.
    """
    folder = RunFolder.existing(run)
    lock = Lock(folder.watch / name / ".lock")
    if not lock.acquire():
        raise UsageError(f"Another process is already watching {folder.path} as '{name}'.")
    done: dict[int, str] = {}
    try:
        while True:
            plan = {"latest_only": latest_only, "every": every, "done": done}
            write_json(folder.watch / name / "plan.json", plan)
            while True:
                # Asked first: a run that has ended by now has nothing more to publish.
                training = folder.lock.is_held()
                checkpoints = list_checkpoints(folder)
                waiting = _waiting(checkpoints, name, latest_only, every, done)
                if waiting or not training:
                    break
                time.sleep(POLL_SECONDS)
            if not waiting:
                return
            checkpoint = waiting[-1 if latest_only else 0]
            yield checkpoint
            done = {kept.step: done[kept.step] for kept in checkpoints if kept.step in done}
            done[checkpoint.step] = checkpoint.checksum
    finally:
        lock.release()


def _waiting(
    checkpoints: Sequence[Checkpoint], name: str, latest_only: bool, every: int, done: dict[int, str]
) -> list[Checkpoint]:
    waiting: list[Checkpoint] = []
    for checkpoint in checkpoints:
        if name in checkpoint.scored_splits or done.get(checkpoint.step) == checkpoint.checksum:
            waiting = [] if latest_only else waiting
        elif checkpoint.step % every == 0:
            waiting.append(checkpoint)
    return waiting


def pending_steps(folder: RunFolder, checkpoints: Sequence[Checkpoint]) -> set[int]:
    """What live watchers have yet to see. A dead one has lost its lock, and holds nothing back."""
    steps = set()
    for path in folder.watch.glob("*/plan.json"):
        if Lock(path.with_name(".lock")).is_held():
            with suppress(OSError, ValueError):
                plan = read_json(path)
                done = {int(step): checksum for step, checksum in plan["done"].items()}
                waiting = _waiting(checkpoints, path.parent.name, plan["latest_only"], plan["every"], done)
                steps |= {checkpoint.step for checkpoint in waiting}
    return steps
