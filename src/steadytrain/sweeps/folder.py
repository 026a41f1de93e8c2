"""A sweep's folder: one run folder per job, named by the job's overrides."""

import hashlib
import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files.io import writing
from steadytrain.files.locks import Lock
from steadytrain.ranking.results import Result
from steadytrain.runs.checksums import read_json, write_json
from steadytrain.runs.folder import (
    FORMAT_VERSION,
    SWEEP_NAMES,
    RunFolder,
    check_format,
    refuse_taken,
    step_folders,
)
from steadytrain.runs.ownership import Ownership
from steadytrain.runs.record import RunRecord, Start
from steadytrain.runs.settings import EARLIER, Change, can_matter, in_words, spelt

log = logging.getLogger(__name__)

_READABLE_LENGTH = 100


def settings_of(overrides: Sequence[str]) -> dict[str, str]:
    """Returns the overrides' values by key, without any leading plus signs."""
    return dict(override.lstrip("+").partition("=")[::2] for override in overrides)


def has_passed(folder: RunFolder, step: int) -> bool:
    """Returns whether a job has a checkpoint of a later step."""
    return max(step_folders(folder.checkpoints), default=0) > step


def has_reached(folder: RunFolder, record: RunRecord, step: int) -> bool:
    """Returns whether a job has nothing to do up to this step: it has paused there, or gone past."""
    return (record.status == "paused" and step in record.scores) or has_passed(folder, step)


@dataclass(eq=False, kw_only=True)
class SweepJob(Result):
    """One job of a sweep. Its `settings` are its overrides, with the changes that a `resume=` has made since."""

    overrides: list[str]
    program: str
    invocation: str
    pid: int
    refused: bool  # it could not start under the latest command that named it
    dropped_after: int | None = None  # as halving has noted it

    @property
    def status(self) -> str:
        """The run's status, or "interrupted" if it has none."""
        return super().status if self.record.status else "interrupted"

    @property
    def later_resumes(self) -> list[Start]:
        """The resumes by which the user has changed the job, which therefore its overrides do not tell."""
        own = self.record.resumes[self.record.branch.inherited_resumes if self.record.branch else 0 :]
        return [resume for resume in own if resume.changes and "resume=" in str(resume.command)]

    @property
    def later_changes(self) -> list[Change]:
        """Those of `changes` that one of `later_resumes` made."""
        return [change for change in self.changes if change.resume in self.later_resumes]

    def as_resumed(self) -> "SweepJob":
        """Returns the job with the settings that it has now."""
        changed = {
            key: spelt(change["to"])
            for resume in self.later_resumes
            for key, change in resume.changes.items()
            if can_matter(key)
        }
        earlier = {EARLIER: in_words(self.later_changes)} if self.later_changes else {}
        return replace(self, settings=self.settings | changed | earlier)

    def _is_outlived(self, step: int) -> bool:
        return any(change.step >= step for change in self.later_changes)

    @property
    def dropped_at(self) -> int | None:
        """The step after which halving took the job no further, unless it has gone on with other settings."""
        return (
            None
            if self.dropped_after is None or self._is_outlived(self.dropped_after)
            else self.dropped_after
        )

    @cached_property
    def pauses(self) -> dict[int, float]:
        """By step, the job's score wherever the sweep has paused it."""
        return {step: score for step, score in self.at_sweeps_pauses.items() if not self._is_outlived(step)}

    def command(self, default_threads: int) -> str | None:
        """Returns the job's command. It names the thread count if that is not `default_threads`."""
        if any(can_matter(key) for resume in self.later_resumes for key in resume.changes):
            return None
        threads = self.record.starts[0].threads
        is_implied = threads == default_threads or "trainer.threads" in settings_of(self.overrides)
        words = [*self.overrides, *([] if is_implied else [f"trainer.threads={threads}"])]
        return f"{self.program} {' '.join(map(_for_a_shell, words))}"


def _for_a_shell(word: str) -> str:
    """Quotes an override for a shell, in double quotes where that keeps Hydra's own single quotes readable."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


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
            record,
            settings_of(entry["overrides"]),
            overrides=entry["overrides"],
            program=entry["program"],
            invocation=entry["invocation"],
            pid=entry["pid"],
            refused=bool(entry["error"]),
            dropped_after=entry.get("dropped_at"),
        ).as_resumed()
