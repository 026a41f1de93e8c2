"""The runs on a page: their names, the settings in which they differ, and which are repeats of one another."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from steadytrain.files.trees import leaves
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import INVOCATION_KEYS, REPEAT_KEYS
from steadytrain.runs.record import FINISHED, RunRecord

if TYPE_CHECKING:  # Single runs can be reported without sweeps/.
    from steadytrain.sweeps.folder import SweepJob
    from steadytrain.sweeps.leaderboard import Leaderboard


@dataclass
class Entry:
    """One run on the page, and its row in the table of runs."""

    folder: RunFolder
    record: RunRecord
    name: str
    status: str
    metric: str | None
    score: float | None
    scored_at: int | None  # the step up to which the score counts; None if the run has finished
    setting: Hashable = None  # shared with its repeats
    setting_name: str = ""
    settings: dict[str, str] = field(default_factory=dict)


def status_of(folder: RunFolder, record: RunRecord) -> str:
    """Returns the status to show. A run that is recorded as running, but that no process holds, was "killed"."""
    status = record.status or "not started"
    return "killed" if status == "running" and not folder.lock.is_held() else status


def list_entries(runs: Sequence[RunFolder], boards: Mapping[str, Leaderboard]) -> list[Entry]:
    """Returns an entry for each run, and then for each sweep's jobs, best first. `boards` has the sweeps by name."""
    is_one_sweep = len(boards) == 1 and not runs
    jobs = [
        entry for name, board in boards.items() for entry in _of_sweep(board, "" if is_one_sweep else name)
    ]
    if is_one_sweep:
        return jobs  # Their overrides say more than their configs, where one `optimizer=sgd` is many keys.
    names, swept = Counter(run.path.name for run in runs), {entry.folder.path for entry in jobs}
    loose = [
        _of_run(run, run.path.name if names[run.path.name] == 1 else str(run.path))
        for run in runs
        if run.path not in swept
    ]
    configs = [_settings(entry) for entry in [*loose, *jobs]]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if len({config.get(key, "null") for config in configs}) > 1]
    for entry, config in zip([*loose, *jobs], configs, strict=True):
        entry.settings = {key: config[key] for key in differing if key in config}
    _find_repeats(loose)
    return [*loose, *jobs]


def _of_run(folder: RunFolder, name: str) -> Entry:
    record = folder.record()
    status, best = status_of(folder, record), record.best
    metric, score = (best["metric"], best["value"]) if best else (None, None)
    return Entry(folder, record, name, status, metric, score, None if status in FINISHED else record.step)


def _of_sweep(board: Leaderboard, sweep: str) -> Iterator[Entry]:
    scored = [(job, score, row.step) for row in board.rows for job, score in row.results]
    everyone: list[tuple[SweepJob, float | None, int | None]] = [
        *scored,
        *((job, None, None) for job in board.unranked),
    ]
    for job, score, step in everyone:
        if job.folder.config.is_file():
            is_dropped = job.dropped_at is not None and job.status == "paused"
            setting = board.setting_of(job)
            yield Entry(
                job.folder,
                job.record,
                name=f"{sweep} {board.label(job)}".lstrip(),
                status="dropped" if is_dropped else status_of(job.folder, job.record),
                metric=board.metric,
                score=score,
                scored_at=step,
                setting=(sweep, setting),
                setting_name=f"{sweep} {setting}".lstrip(),
                settings={key: job.settings[key] for key in board.swept if key in job.settings},
            )


def _settings(entry: Entry) -> dict[str, str]:
    config = entry.folder.settings()
    settings = {
        str(key): value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in leaves(config)
        if key not in INVOCATION_KEYS
    }
    if settings.get("data.split_seed") == "null":
        settings["data.split_seed"] = "0"  # which it stands for, so the two are one repeat
    branch = entry.record.branch
    return settings | ({"branch": f"{RunFolder(branch.parent).path.name}@{branch.step}"} if branch else {})


def _find_repeats(entries: Sequence[Entry]) -> None:
    """Gives repeats the same `setting`. A second run with the very same config is no repeat, and is drawn apart."""
    seen: Counter[Hashable] = Counter()
    for entry in entries:
        seen[config := frozenset(entry.settings.items())] += 1
        entry.setting = frozenset(item for item in config if item[0] not in REPEAT_KEYS), seen[config]
    for entry in entries:
        entry.setting_name = ", ".join(other.name for other in entries if other.setting == entry.setting)
