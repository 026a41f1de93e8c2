"""The checkpoints in a run folder."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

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


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Oldest first; without those whose manifest cannot be read."""
    found = []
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
        metrics = {tag: float(value) for tag, value in (metrics | manifest["metrics"]).items()}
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
