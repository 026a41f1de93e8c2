"""Where things are in a run folder, its lock, and run.json."""

import os
import re
import threading
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files import Lock, read_json, write_json
from steadytrain.runs.ownership import Ownership

FORMAT_VERSION = 2
FINISHED = ("completed", "stopped")
ENDED = (*FINISHED, "diverged")  # the statuses from which the same command does not go on
# In a config, they say what to do with a run, and are no part of it.
INVOCATION_KEYS = ("run_dir", "resume", "branch", "until", "saved_code", "replay", "trust")


def step_name(step: int) -> str:
    return f"step_{step:09d}"


def step_folders(parent: Path) -> dict[int, Path]:
    """By step, in order. Anything else in the folder is ignored."""
    paths = parent.iterdir() if parent.is_dir() else ()
    named = (path for path in paths if re.fullmatch(r"step_\d{9}", path.name) and path.is_dir())
    return {int(path.name[5:]): path for path in sorted(named)}


def check_format(contents: dict[str, Any], path: Path) -> None:
    if contents["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {contents['format_version']}, newer than this steadytrain's "
            f"{FORMAT_VERSION}. Upgrade to open it."
        )


def refuse_url(path: Path | str) -> None:
    if re.match(r"[A-Za-z][\w+.:-]+:/", str(path)):
        raise UsageError(
            f"A run's folder must be on a file system, and {str(path).partition('/')[0]}// is a URL. "
            "Use a local or mounted folder, and copy it from there."
        )


def starts_in(record: dict[str, Any]) -> list[dict[str, Any]]:
    """What run.json says of each process that has trained the run: the first, and then the resumes."""
    return [record["provenance"], *record.get("resumes", ())] if "provenance" in record else []


class FolderLost(Exception):
    """The run's folder was moved or deleted. Raised between steps, where the state can still be saved."""


class RunFolder:
    """The paths of one run, and its record."""

    def __init__(self, path: Path | str) -> None:
        self._updating = threading.Lock()
        self.point_at(path)

    def point_at(self, path: Path | str) -> None:
        refuse_url(path)
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.media = self.path / "media.jsonl"
        self.log = self.path / "train.log"
        self.data = self.path / "data"
        self.code = self.path / "code"
        self.configs = self.path / "configs"
        self.planned = self.configs / "planned.yaml"
        self.rescored = self.path / "rescored.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.frozen = self.path / "frozen"
        self.incidents = self.path / "incidents"
        self.watch = self.path / "watch"
        self.config_in_force = self.path / ".config.yaml"  # a copy, which shows an edit by hand
        self.lock, self.owner = Lock(self.path / ".lock"), Ownership(self.path, self.path / ".lock")
        self._record = self.path / "run.json"
        self._pinned: os.stat_result | None = None

    def config_before(self, resume: int) -> Path:
        """That which a resume replaced. The first resume is 1."""
        return self.configs / f"before_resume_{resume}.yaml"

    def pin(self) -> None:
        """Notes which folder is at the path. Its lock tells: a file that is open keeps its inode."""
        self._pinned = (self.path / ".lock").stat()

    def is_lost(self) -> bool:
        try:
            is_same = self._pinned is None or os.path.samestat(self._pinned, (self.path / ".lock").stat())
            return not is_same or self.lock.is_lost()
        except (FileNotFoundError, NotADirectoryError):
            return True

    def check_links(self, trust: bool) -> None:
        """A folder that holds no run yet is the user's own choice, whatever it links to."""
        if (
            os.path.lexists(self.config)
            or os.path.lexists(self._record)
            or (self.path / ".lock").is_symlink()
        ):
            self.owner.check_links(trust)

    def holds_sweep(self) -> bool:
        return (self.path / ".jobs").exists()

    def holds_results(self) -> bool:
        return self.metrics.exists() or any(self.checkpoints.glob("*"))

    @classmethod
    def existing(cls, path: Path | str, trust: bool = False) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            if folder.holds_sweep():
                raise UsageError(
                    f"{folder.path} is a sweep's folder, not a run's. Name one of the jobs in it."
                )
            raise UsageError(f"{folder.path} is not a run folder: it has no config.yaml.")
        folder.check_links(trust)
        folder.record()
        return folder

    def record(self) -> dict[str, Any]:
        """run.json; empty before the run has begun."""
        try:
            record = read_json(self._record)
            check_format(record, self._record)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self._record} is damaged ({error}). Delete it, and a resume rebuilds it from the checkpoints."
            ) from error
        return record

    def update(self, **fields: Any) -> None:
        with self._updating:
            record = {**self.record(), **fields, "format_version": FORMAT_VERSION}
            write_json(self._record, record, self.lock.check)
