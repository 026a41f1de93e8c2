"""A sweep's folder: one run folder per job, named by the job's overrides."""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.contracts.settings import USUAL_HELD_OUT_SHARE
from steadytrain.errors import UsageError
from steadytrain.files.io import writing
from steadytrain.files.locks import Lock
from steadytrain.files.trees import leaves
from steadytrain.runs.best import Criterion
from steadytrain.runs.checksums import read_json, write_json
from steadytrain.runs.folder import (
    FORMAT_VERSION,
    REPEAT_KEYS,
    SWEEP_NAMES,
    RunFolder,
    check_format,
    refuse_taken,
    step_folders,
)
from steadytrain.runs.ownership import Ownership
from steadytrain.runs.record import FINISHED, RunRecord

log = logging.getLogger(__name__)

_READABLE_LENGTH = 100


class Repeat(NamedTuple):
    """A job's values for `REPEAT_KEYS`."""

    split_seed: str
    fold: str
    seed: str


def settings_of(overrides: Sequence[str]) -> dict[str, str]:
    """Returns the overrides' values by key, without any leading plus signs."""
    return dict(override.lstrip("+").partition("=")[::2] for override in overrides)


def has_passed(folder: RunFolder, step: int) -> bool:
    """Returns whether a job has a checkpoint of a later step."""
    return max(step_folders(folder.checkpoints), default=0) > step


def has_reached(folder: RunFolder, record: RunRecord, step: int) -> bool:
    """Returns whether a job has nothing to do up to this step: it has paused there, or gone past."""
    return (record.status == "paused" and step in record.scores) or has_passed(folder, step)


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep: its run folder, and the command that made it."""

    folder: RunFolder
    overrides: list[str]
    program: str
    invocation: str
    pid: int
    refused: bool  # it could not start under the latest command that named it
    record: RunRecord  # its run.json, or why it could not start
    dropped_at: int | None = None  # the step after which halving took it no further

    @cached_property
    def settings(self) -> dict[str, str]:
        """The job's overrides, as values by key."""
        return settings_of(self.overrides)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The job's saved config. Only a job that has begun has one."""
        return self.folder.settings()

    @cached_property
    def repeat(self) -> Repeat:
        """Which repeat the job is. The config tells, since `seed=0` equals no override. A null split_seed is 0."""
        values = dict(leaves(self.config))
        return Repeat(*(str(values.get(key) or 0) for key in REPEAT_KEYS))

    @property
    def held_out_share(self) -> float:
        """The share of the data that validates one repeat."""
        data = self.config["data"]
        return 1 / data["folds"] if data.get("folds") else data.get("valid_fraction") or USUAL_HELD_OUT_SHARE

    @property
    def status(self) -> str:
        """The status in run.json, or "interrupted" if there is none."""
        return self.record.status or "interrupted"

    @property
    def has_finished(self) -> bool:
        """Whether the job has completed, or has been stopped early."""
        return self.status in FINISHED

    @property
    def has_broken_off(self) -> bool:
        """Whether the job has failed or diverged."""
        return self.status in ("failed", "diverged")

    @property
    def criterion(self) -> Criterion:
        """The metric and mode by which the job chooses its best checkpoint."""
        return Criterion.of(self.config)

    @property
    def scored_steps(self) -> list[int]:
        """The steps at which the job paused and had a score."""
        return [step for step, score in self.record.scores.items() if score is not None]

    def score(self, step: int | None = None) -> float | None:
        """Returns the best score up to a pause, or with None to the end. A job that ended sooner keeps its score."""
        if step is not None and step in self.scored_steps:
            return self.record.scores[step]
        best = self.record.best
        return best["value"] if best and self.had_finished_by(step) else None

    def had_finished_by(self, step: int | None) -> bool:
        """Returns whether the job finished at or before this step, or with None at any step."""
        return self.has_finished and (step is None or self.record.step <= step)

    def is_lost(self, step: int | None) -> bool:
        """Returns whether the job failed or diverged before it had a score at this step."""
        return self.has_broken_off and self.score(step) is None


class SweepFolder:
    """The paths of one sweep, and its list of jobs."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().absolute()
        self._entries = self.path / ".jobs"
        self.stop_marker = self._entries / "stop"
        self.lock, self.owner = Lock(self._entries / ".lock"), Ownership(self.path, self._entries / ".lock")

    def exists(self) -> bool:
        """Returns whether a sweep has been started in the folder."""
        return self._entries.is_dir()

    def claim(self, trust: bool = False) -> None:
        """Checks that the folder can hold the sweep, takes its lock, and clears what an earlier command left."""
        if RunFolder(self.path).holds_run():
            raise UsageError(f"run_dir: {self.path} holds a single run. Choose another folder for the sweep.")
        if existed := (self._entries / ".lock").exists() or any(self._entries.glob("*_????????.json")):
            self.owner.check_links(trust)
        else:
            refuse_taken(self.path, SWEEP_NAMES, "sweep")
        if not self.lock.acquire():
            raise UsageError(f"Another process is running the sweep in {self.path}.")
        if not existed:
            self.owner.claim()
        with writing(self.stop_marker):
            self.stop_marker.unlink(missing_ok=True)
            for job in self.jobs():
                if job.refused and not job.folder.path.exists():  # an earlier command's mistake
                    self._entry_of(job.folder.path).unlink()

    def path_of(self, overrides: Sequence[str]) -> Path:
        """Returns the run folder of the job with these overrides, in whatever order they come."""
        identity = ",".join(f"{key}={value}" for key, value in sorted(settings_of(overrides).items()))
        # No "=" or ",", so that the name can be typed in an override without quotes.
        readable = re.sub(r"[^A-Za-z0-9._-]+", "_", identity.replace("=", "-"))[-_READABLE_LENGTH:].strip(
            "._-"
        )
        return self.path / f"{readable or 'job'}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    def _entry_of(self, job: Path) -> Path:
        return self._entries / f"{job.name}.json"

    def enter(
        self, overrides: Sequence[str], program: str, invocation: str, error: str | None = None
    ) -> Path:
        """Lists a job, and returns its run folder's path."""
        path = self.path_of(overrides)
        entry = {
            "overrides": list(overrides),
            "program": program,
            "invocation": invocation,
            "pid": os.getpid(),
        }
        write_json(self._entry_of(path), {"format_version": FORMAT_VERSION, **entry, "error": error})
        return path

    def drop(self, path: Path, step: int) -> None:
        """Records that halving takes a job no further than this step."""
        self._note(path, dropped_at=step)

    def note_failure(self, path: Path, reason: str | None) -> None:
        """Records why a job failed. Its run.json may not say, since a failed start leaves the folder as it was."""
        self._note(path, failure=reason)

    def _note(self, path: Path, **fields: Any) -> None:
        """Adds fields to a job's entry. They last until the job is entered again."""
        write_json(self._entry_of(path), read_json(self._entry_of(path)) | fields)

    def jobs(self) -> list[SweepJob]:
        """Returns all listed jobs, in the order of their folders' names."""
        return [self.job(self.path / path.stem) for path in sorted(self._entries.glob("[!.]*_????????.json"))]

    def warn_of_unlisted_jobs(self) -> None:
        """Warns of each job whose folder is here but whose entry in .jobs/ is gone."""
        for record in sorted(self.path.glob(f"*_{'[0-9a-f]' * 8}/run.json")):
            if not (entry := self._entry_of(record.parent)).exists():
                log.warning(
                    "%s is gone, so that job is not ranked. Repeat its command to list it again.", entry
                )

    def job(self, path: Path) -> SweepJob:
        """Reads a job's entry and record. A job that could not start, or has a damaged record, counts as failed."""
        entry, folder = read_json(self._entry_of(path)), RunFolder(path)
        check_format(entry, self._entry_of(path))
        try:
            folder.check_record_is_there()
            folder.check_is_one_run()
            record = folder.record()
            # A refused command does not undo what a job had already done.
            if entry["error"] and not record.exists:
                record = RunRecord(status="failed", reason=entry["error"])
        except UsageError as error:
            record = RunRecord(status="failed", reason=str(error))
        if not (record.status or path.exists()):
            record = RunRecord(reason="its folder is gone, or it has not begun")
        if entry.get("failure") and not record.has_ended:
            record = replace(record, status="failed", reason=entry["failure"])
        return SweepJob(
            folder,
            entry["overrides"],
            entry["program"],
            entry["invocation"],
            entry["pid"],
            bool(entry["error"]),
            record,
            entry.get("dropped_at"),
        )
