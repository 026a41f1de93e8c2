"""A sweep's folder: one run folder per job, named by the job's overrides."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files import Lock, read_json, write_json, writing
from steadytrain.runs.folder import FORMAT_VERSION, RunFolder, check_format
from steadytrain.runs.ownership import Ownership

_READABLE_LENGTH = 100


def settings_of(overrides: Sequence[str]) -> dict[str, str]:
    return dict(override.lstrip("+").partition("=")[::2] for override in overrides)


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep: its run folder, and the command that made it."""

    folder: RunFolder
    overrides: list[str]
    program: str
    invocation: str
    pid: int
    refused: bool  # by the latest command that named it
    record: dict[str, Any]  # its run.json, or why it could not start

    @property
    def settings(self) -> dict[str, str]:
        return settings_of(self.overrides)

    @property
    def status(self) -> str:
        return self.record.get("status", "interrupted")


class SweepFolder:
    """The paths of one sweep, and its list of jobs."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().absolute()
        self._entries = self.path / ".jobs"
        self.stop_marker = self._entries / "stop"
        self.lock, self.owner = Lock(self._entries / ".lock"), Ownership(self.path, self._entries / ".lock")

    def exists(self) -> bool:
        return self._entries.is_dir()

    def claim(self, trust: bool = False) -> None:
        if existed := self.exists():
            self.owner.check_links(trust)
        if RunFolder(self.path).config.exists():
            raise UsageError(f"run_dir: {self.path} holds a single run. Choose another folder for the sweep.")
        if not self.lock.acquire():
            raise UsageError(f"Another process is running the sweep in {self.path}.")
        if not existed:
            self.owner.claim()
        with writing(self.stop_marker):
            self.stop_marker.unlink(missing_ok=True)
            for job in self.jobs():
                if job.refused and not job.folder.path.exists():  # an earlier command's mistake
                    (self._entries / f"{job.folder.path.name}.json").unlink()

    def enter(
        self, overrides: Sequence[str], program: str, invocation: str, error: str | None = None
    ) -> Path:
        """Lists a job, and returns its run folder's path."""
        identity = ",".join(f"{key}={value}" for key, value in sorted(settings_of(overrides).items()))
        # No "=" or ",", so that the name can be typed in an override without quotes.
        readable = re.sub(r"[^A-Za-z0-9._-]+", "_", identity.replace("=", "-"))[-_READABLE_LENGTH:].strip(
            "._-"
        )
        name = f"{readable or 'job'}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
        entry = {
            "overrides": list(overrides),
            "program": program,
            "invocation": invocation,
            "pid": os.getpid(),
        }
        write_json(
            self._entries / f"{name}.json", {"format_version": FORMAT_VERSION, **entry, "error": error}
        )
        return self.path / name

    def jobs(self) -> list[SweepJob]:
        jobs = []
        for path in sorted(self._entries.glob("[!.]*.json")):
            entry, folder = read_json(path), RunFolder(self.path / path.stem)
            check_format(entry, path)
            try:
                # A refused command does not undo what a job had already done.
                record = folder.record() or (
                    {"status": "failed", "reason": entry["error"]} if entry["error"] else {}
                )
            except UsageError as error:
                record = {"status": "failed", "reason": str(error)}
            jobs.append(
                SweepJob(
                    folder,
                    entry["overrides"],
                    entry["program"],
                    entry["invocation"],
                    entry["pid"],
                    bool(entry["error"]),
                    record,
                )
            )
        return jobs
