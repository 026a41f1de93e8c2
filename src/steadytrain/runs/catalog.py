"""The checkpoints in a run folder."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files import read_json
from steadytrain.runs.folder import RunFolder, step_folders, step_name
from steadytrain.runs.storage import DamagedError, read_manifest


@dataclass(frozen=True)
class Checkpoint:
    """A saved state, as its manifest and the watchers' scores describe it."""

    path: Path
    step: int
    epoch: int
    metrics: dict[str, float] = field(default_factory=dict)  # its epoch's tags, then a watcher's
    cut_short: bool = False  # validated in mid-epoch, because the run was ending
    checksum: str = ""
    scored_splits: frozenset[str] = frozenset()  # by a watcher


def score_path(folder: RunFolder, split: str, step: int) -> Path:
    return folder.watch / split / f"{step_name(step)}.json"


def read_rescored(folder: RunFolder) -> dict[str, Any]:
    """If changed code has withdrawn scores: up to which `step`, and by checksum the `metrics` that replace them."""
    try:
        return read_json(folder.rescored)
    except FileNotFoundError:
        return {"step": -1, "metrics": {}}
    except ValueError as error:
        raise UsageError(
            f"{folder.rescored} is damaged. Delete it, and the older scores count again."
        ) from error


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Oldest first; without those whose manifest cannot be read."""
    found, rescored = [], read_rescored(folder)["metrics"]
    for step, path in step_folders(folder.checkpoints).items():
        try:
            manifest = read_manifest(path)
        except DamagedError:
            continue
        metrics, scored = {}, set()
        for split in ("valid", "test"):
            with suppress(OSError, ValueError):
                score = read_json(score_path(folder, split, step))
                if score["checksum"] == manifest["checksum"]:  # a rollback may have rewritten the step
                    metrics.update(score["metrics"])
                    scored.add(split)
        standing = rescored.get(manifest["checksum"], metrics | manifest["metrics"])
        metrics = {tag: float(value) for tag, value in standing.items()}
        found.append(
            Checkpoint(
                path,
                step,
                manifest["epoch"],
                metrics,
                manifest["cut_short"],
                manifest["checksum"],
                frozenset(scored),
            )
        )
    return found
