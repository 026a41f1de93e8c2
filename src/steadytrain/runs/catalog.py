"""Lists the checkpoints in a run's folder, each with its metrics."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.errors import DamagedError
from steadytrain.runs import checksums
from steadytrain.runs.folder import RunFolder, step_folders, step_name
from steadytrain.runs.storage import read_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A saved state, as its manifest and the watchers' scores describe it."""

    path: Path
    step: int
    epoch: int
    metrics: dict[str, float] = field(default_factory=dict)  # its own validation's, and a watcher's
    cut_short: bool = False  # validated in mid-epoch, because the run was ending
    checksum: str = ""  # of its manifest
    scored_splits: frozenset[str] = frozenset()  # the splits on which a watcher has scored it


def score_path(folder: RunFolder, split: str, step: int) -> Path:
    """Returns the path of the file in which a watcher writes a checkpoint's metrics on one split."""
    return folder.watch / split / f"{step_name(step)}.json"


def read_score(path: Path) -> dict[str, Any] | None:
    """Returns what a watcher has written. A damaged score counts as none, so that it is made again."""
    try:
        return {**json.loads(checksums.read_text(path))}
    except (DamagedError, ValueError, TypeError):
        log.warning(
            "%s is damaged, and does not count. `steadytrain watch --all` scores that step again.", path
        )
    except OSError:
        pass
    return None


def read_rescored(folder: RunFolder) -> dict[str, Any]:
    """Returns up to which `step` changed code has withdrawn scores, and the new `metrics` by checkpoint checksum."""
    try:
        return checksums.read_json(folder.rescored)
    except FileNotFoundError:
        return {"step": -1, "metrics": {}}


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Returns the run's checkpoints, oldest first, without those whose manifest cannot be read."""
    found, rescored = [], read_rescored(folder)["metrics"]
    for step, path in step_folders(folder.checkpoints).items():
        try:
            manifest = read_manifest(path)
        except DamagedError:
            continue
        metrics, scored = {}, set()
        for split in ("valid", "test"):
            score = read_score(score_path(folder, split, step))
            if score and score["checksum"] == manifest["checksum"]:  # a rollback may have rewritten the step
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
