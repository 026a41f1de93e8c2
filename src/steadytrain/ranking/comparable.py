"""Keeps out of a ranking the jobs that had other code, data or first weights than the latest."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from zipfile import BadZipFile

import numpy as np

from steadytrain.errors import UsageError
from steadytrain.files.io import read_json
from steadytrain.ranking.results import Result
from steadytrain.ranking.rows import Row
from steadytrain.runs.code import KeptCode, does_the_same
from steadytrain.runs.record import RunRecord
from steadytrain.state.fingerprint import OF_FILE, Fingerprint, differences, is_number_entry, of_data

# These settings choose no data.
_BATCHING = ("batch_size", "eval_batch_size", "num_workers", "shuffle", "shuffle_buffer", "drop_last")


def with_outdated_unscored(jobs: Sequence[Result]) -> list[Result]:
    """Returns the jobs, with the status "outdated" and no score for those that do not compare with later ones.

    Code or data may be edited in mid-sweep, or between a sweep and the resume of one of its jobs.
    """
    reasons = {
        job: f"it was trained before a change in {', '.join(names)}" for job, names in outdated(jobs).items()
    }
    return [
        replace(job, record=RunRecord(status="outdated", reason=reasons[job])) if job in reasons else job
        for job in jobs
    ]


def outdated(jobs: Sequence[Result]) -> dict[Result, list[str]]:
    """Returns, for each job that had other code or data than a later one, the names of what has changed."""
    scored = [job for job in jobs if (job.pauses or job.score() is not None) and job.folder.config.exists()]
    code: dict[str, KeptCode] = {}  # by file name, the code of the latest job that has imported the file
    # The latest job's data, by its settings and its seed. Under None is the part that all seeds share.
    data: dict[tuple[str, int | None], Fingerprint] = {}
    files: Fingerprint = {}  # of each file that a setting names, the latest job's entry
    unseeded = _same_for_two_seeds(scored)
    found_outdated = {}
    for job in sorted(scored, key=_latest_start, reverse=True):
        settings, found = _data_of(job)
        shared = {
            name: entry
            for name, entry in found.items()
            if name.startswith("the file ") or (settings, name) in unseeded
        }
        named = {
            name: entry for name, entry in (job.record.fingerprint or {}).items() if name.startswith(OF_FILE)
        }
        files = named | files
        changes = [
            *_changed_code(job, code),
            *differences(data.setdefault((settings, job.config["seed"]), found), found),
            *differences(data.setdefault((settings, None), shared), shared),
            *differences(files, named),
        ]
        if changes:
            found_outdated[job] = list(dict.fromkeys(changes))
    return found_outdated


def scores_other_rows(row: Row, other: Row) -> bool:
    """Returns whether two settings split as many rows, in a repeat that both have, but held out different ones."""
    with suppress(OSError, ValueError, BadZipFile):
        first, second = (np.load(job.folder.data / "cut.npz")["sides"] == 1 for job in _pair(row, other))
        return bool(
            len(first) == len(second) and (first & second).sum() < 0.9 * min(first.sum(), second.sum())
        )
    return False


def counts_other_tokens(row: Row, other: Row) -> bool:
    """Returns whether two settings of a chat model count another number of held-out tokens."""
    with suppress(OSError, ValueError, KeyError):
        first, second = (read_json(job.folder.data / "chat.json")["counted"] for job in _pair(row, other))
        return bool(first != second)
    return False


def _pair(row: Row, other: Row) -> tuple[Result, ...]:
    """Returns each setting's job of a repeat that both have, or nothing."""
    jobs = {job.repeat: job for job, _ in other.results}
    return next(((job, jobs[job.repeat]) for job, _ in row.results if job.repeat in jobs), ())


def _data_of(job: Result) -> tuple[str, Fingerprint]:
    """Returns the settings that choose a job's data, apart from the seed, and the fingerprint of that data."""
    source = {key: value for key, value in job.config["data"].items() if key not in _BATCHING}
    found = of_data(job.record.fingerprint or {}) | (job.record.data_checksums or {})
    return repr((source, job.config["model"].get("name"))), found


def _same_for_two_seeds(jobs: Sequence[Result]) -> set[tuple[str, str]]:
    """Returns the settings and name of each part of the data that two seeds share, and so no seed draws or splits."""
    seeds: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for job in jobs:
        settings, found = _data_of(job)
        for name, entry in found.items():
            if entry and not is_number_entry(entry):  # two draws of a small number may agree by chance
                seeds[settings, name, repr(entry)].add(job.config["seed"])
    return {(settings, name) for (settings, name, _), its_seeds in seeds.items() if len(its_seeds) > 1}


def _latest_start(job: Result) -> tuple[float, float]:
    """Returns when a job last started. The record has whole seconds, so the config file's time breaks ties."""
    started = datetime.fromisoformat(job.record.starts[-1].time)
    return started.timestamp(), job.folder.config.stat().st_mtime


def _changed_code(job: Result, latest: dict[str, KeptCode]) -> list[str]:
    """Returns the files whose code differs from `latest`, and adds there those that no later job has imported."""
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
