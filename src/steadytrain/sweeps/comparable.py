"""Keeps out of a ranking the jobs that had other code, data or first weights than the latest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.runs.code import KeptCode, does_the_same
from steadytrain.runs.folder import starts_in
from steadytrain.state.fingerprint import OF_FILE, differences, of_data
from steadytrain.sweeps.folder import SweepJob

_BATCHING = ("batch_size", "eval_batch_size", "num_workers", "shuffle", "drop_last")  # these choose no data


def with_outdated_unscored(jobs: Sequence[SweepJob]) -> list[SweepJob]:
    """An edit may come in mid-sweep, or between a sweep and the resume of one of its jobs."""
    scored = [
        job for job in jobs if (job.scored_steps or job.score() is not None) and job.folder.config.exists()
    ]
    code: dict[str, KeptCode] = {}  # by a file's name, that of the latest job that has imported it
    data: dict[str, dict[str, Any]] = {}  # by the settings that choose the data, the latest job's
    files: dict[str, str | None] = {}  # by a setting that names a file, the latest job's digest
    outdated = {}
    for job in sorted(scored, key=_latest_start, reverse=True):
        found = of_data(job.record.get("fingerprint", {})) | job.record["provenance"].get(
            "data_checksums", {}
        )
        source = {key: one for key, one in job.config["data"].items() if key not in _BATCHING}
        settings = repr((source, job.config["seed"], job.config["model"].get("name")))
        named = {
            name: one for name, one in job.record.get("fingerprint", {}).items() if name.startswith(OF_FILE)
        }
        files = named | files
        changes = differences(data.setdefault(settings, found), found) + differences(files, named)
        if changes := _changed_code(job, code) + changes:
            reason = f"it was trained before a change in {', '.join(changes)}"
            outdated[job.folder.path] = {"status": "outdated", "reason": reason}
    return [
        replace(job, record=outdated[job.folder.path]) if job.folder.path in outdated else job for job in jobs
    ]


def _latest_start(job: SweepJob) -> tuple[float, float]:
    """The record has whole seconds, and its file's time tells the jobs of one second apart."""
    started = datetime.fromisoformat(starts_in(job.record)[-1]["time"])
    return started.timestamp(), job.folder.config.stat().st_mtime


def _changed_code(job: SweepJob, latest: dict[str, KeptCode]) -> list[str]:
    with suppress(UsageError):  # an older run has kept none
        kept = KeptCode.latest(job.folder)
        others = {name: latest.setdefault(name, kept) for name, file in kept.files.items() if file.imported}
        return [
            name
            for name, other in others.items()
            if other.files[name].sha256 != kept.files[name].sha256
            and not does_the_same(other.content(name), kept.content(name))
        ]
    return []
