"""Ranks a sweep's settings by validation, as a table, leaderboard.csv, and TensorBoard's HParams page."""

import io
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from steadytrain.files import replacing, write_text
from steadytrain.limits import read_yaml_text
from steadytrain.loggers import events
from steadytrain.runs.best import Criterion
from steadytrain.runs.folder import step_name
from steadytrain.spreadsheets import write_rows
from steadytrain.sweeps.folder import SweepFolder, SweepJob


def _score(job: SweepJob) -> float | None:
    best = job.record.get("best")
    return float(best["value"]) if best and job.status in ("completed", "stopped") else None


@dataclass
class Row:
    """One setting, over its seeds."""

    settings: dict[str, str]
    jobs: list[SweepJob]  # those with a result, best first
    lost: int  # failed or diverged

    @property
    def scores(self) -> list[float]:
        return [score for job in self.jobs if (score := _score(job)) is not None]

    @property
    def mean(self) -> float:
        return sum(self.scores) / len(self.scores)

    @property
    def deviation(self) -> float | None:
        scores = self.scores
        return (
            math.sqrt(sum((score - self.mean) ** 2 for score in scores) / (len(scores) - 1))
            if len(scores) > 1
            else None
        )

    @property
    def checkpoint(self) -> str:
        """Relative to the sweep's folder; empty if the best job has not kept its best."""
        job = self.jobs[0]
        path = job.folder.checkpoints / step_name(job.record["best"]["step"])
        return str(path.relative_to(job.folder.path.parent)) if path.exists() else ""


class Leaderboard:
    """A sweep's settings, best first, each averaged over its seeds."""

    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        self.jobs = jobs
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        self.swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        self.columns = [key for key in self.swept if key != "seed"]
        criteria = {job.folder.path: _criterion(job) for job in jobs if _score(job) is not None}
        criterion = next(iter(criteria.values()), Criterion("val/loss", "min"))
        self.metric = criterion.metric
        groups = defaultdict(list)
        for job in jobs:
            groups[tuple(job.settings.get(key, "") for key in self.columns)].append(job)
        self.rows = []
        for values, members in groups.items():
            scored = [job for job in members if criteria.get(job.folder.path) == criterion]
            lost = sum(job.status in ("failed", "diverged") for job in members)
            if scored:
                scored.sort(key=lambda job: criterion.cost(_score(job) or 0.0))
                self.rows.append(Row(dict(zip(self.columns, values, strict=True)), scored, lost))
        # The mean of the seeds that survived would flatter an unstable setting.
        self.rows.sort(key=lambda row: (row.lost > 0, criterion.cost(row.mean)))
        ranked = {job.folder.path for row in self.rows for job in row.jobs}
        self.unranked = [job for job in jobs if job.folder.path not in ranked]

    def label(self, job: SweepJob) -> str:
        return (
            " ".join(f"{key}={job.settings[key]}" for key in self.swept if key in job.settings)
            or job.folder.path.name
        )

    def table(self) -> list[list[Any]]:
        header = ["rank", *self.columns, "metric", "mean", "std", "count", "lost", "checkpoint"]
        return [header] + [
            [
                rank,
                *row.settings.values(),
                self.metric,
                row.mean,
                row.deviation,
                len(row.jobs),
                row.lost,
                row.checkpoint,
            ]
            for rank, row in enumerate(self.rows, 1)
        ]

    def problems(self) -> list[str]:
        lines = []
        for job in self.unranked:
            reason = (
                job.record.get("reason")
                if job.status not in ("completed", "stopped")
                else f"it has no best {self.metric}"
            )
            lines.append(
                f"{job.status}: {self.label(job)}" + (f": {reason.splitlines()[0]}" if reason else "")
            )
        return lines

    def winner(self, default_threads: int) -> list[str]:
        if not self.rows:
            return ["No job has a result."]
        job, checkpoint = self.rows[0].jobs[0], self.rows[0].checkpoint
        threads = job.record["provenance"]["threads"]
        same_threads = (
            []
            if threads == default_threads or "trainer.threads" in job.settings
            else [f"trainer.threads={threads}"]
        )
        return [
            f"Winner: {self.label(job)}, with {self.metric} {_score(job):.6g}",
            f"Checkpoint: {job.folder.path.parent / checkpoint if checkpoint else 'not kept'}",
            f"Reproduce: {job.program} {shlex.join([*job.overrides, *same_threads])}",
        ]


def _criterion(job: SweepJob) -> Criterion:
    return Criterion.of(yaml.safe_load(read_yaml_text(job.folder.config)))


def show(cell: Any) -> str:
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def publish_ranking(sweep: SweepFolder, default_threads: int) -> str:
    """Writes leaderboard.csv and the HParams events, and returns the summary to print."""
    board = Leaderboard(sweep.jobs())
    text = io.StringIO()
    write_rows(text, board.table())
    write_text(sweep.path / "leaderboard.csv", text.getvalue())
    _write_hparams(sweep, board)
    cells = [[show(cell) for cell in row[:-1]] for row in board.table()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n\n".join(
        "\n".join(part) for part in (lines, board.problems(), board.winner(default_threads)) if part
    )


def _write_hparams(sweep: SweepFolder, board: Leaderboard) -> None:
    from tensorboard.plugins.hparams import summary_v2 as hparams

    keys = board.swept or list(board.jobs[0].settings) or ["job"]
    numeric = {key for key in keys if all(_is_number(job.settings.get(key, "")) for job in board.jobs)}
    values = [
        {key: (float if key in numeric else str)(job.settings.get(key, "")) for key in keys}
        for job in board.jobs
    ]
    # The page hides the runs whose values lie outside a column's domain.
    domains = {key: sorted({each[key] for each in values}) for key in keys}
    columns = [hparams.HParam(key, hparams.Discrete(domain)) for key, domain in domains.items()]
    metrics = [
        hparams.Metric("best/value", display_name=f"best {board.metric}"),
        hparams.Metric("train/loss"),
    ]
    summaries = {sweep.path: hparams.hparams_config_pb(columns, metrics)}
    for job, settings in zip(board.jobs, values, strict=True):
        if job.folder.tensorboard.is_dir():
            summaries[job.folder.tensorboard] = hparams.hparams_pb(settings, trial_id=job.folder.path.name)
    for folder, summary in summaries.items():
        with replacing(folder / "events.out.tfevents.0.hparams") as temporary:
            temporary.write_bytes(events.header(0.0) + events.record(wall_time=0.0, summary=summary))
