"""Reports a sweep's result: the table of its settings, leaderboard.csv, the winner, and how sure that is."""

import io
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from steadytrain.files.io import replacing, write_text
from steadytrain.files.tables import aligned, show, write_rows
from steadytrain.files.trees import leaves
from steadytrain.loggers import events
from steadytrain.runs.folder import INVOCATION_KEYS, REPEAT_KEYS, step_name
from steadytrain.sweeps.comparable import counts_other_tokens, scores_other_rows, with_outdated_unscored
from steadytrain.sweeps.folder import SweepFolder, SweepJob
from steadytrain.sweeps.intervals import CONFIDENCE, Difference
from steadytrain.sweeps.ranking import Row, common_criterion, ranked

_FIGURES = ("metric", "mean", "std", "count", "lost", "checkpoint")
_AGAINST_THE_WINNER = ("difference", "ci_low", "ci_high", "pairs")
_STEPS = ("dropped_at", "paused_at")
_NAMED = 10  # the most names that a message lists


class Leaderboard:
    """A sweep's settings, best first, each averaged over its repeats."""

    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        self.jobs = jobs = with_outdated_unscored(jobs)
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        self.swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        self.columns = [key for key in self.swept if key not in REPEAT_KEYS]
        criterion = common_criterion(jobs)
        self.metric = criterion.metric
        groups = defaultdict(list)
        for job in jobs:
            groups[tuple(job.settings.get(key) for key in self.columns)].append(job)
        self._settings = len(groups)
        self.rows = ranked(Row(repeats, _standing_step(repeats), criterion) for repeats in groups.values())
        self.differences = [row.minus(self.rows[0], len(self.rows)) for row in self.rows[1:]]
        scored = {
            job.folder.path
            for row in self.rows
            for job in row.jobs
            if job.score(row.step) is not None and job.criterion == criterion
        }
        self.unranked = [job for job in jobs if job.folder.path not in scored]

    def label(self, job: SweepJob) -> str:
        """Returns a job's name: its swept overrides, or its folder's name if it has none."""
        return _spelt(job, self.swept) or job.folder.path.name

    def setting_of(self, job: SweepJob) -> str:
        """Returns the name of a job's setting: its swept overrides, without those that only choose a repeat."""
        return _spelt(job, self.columns) or ("the defaults" if self.columns else "the only setting")

    def table(self) -> list[list[Any]]:
        """Returns the cells of leaderboard.csv: a header, and a row for each ranked setting."""
        table: list[list[Any]] = [["rank", *self.columns, *_FIGURES, *_AGAINST_THE_WINNER, *_STEPS]]
        for rank, row in enumerate(self.rows, 1):
            settings = [row.jobs[0].settings.get(key, "") for key in self.columns]
            figures = [self.metric, row.mean, row.deviation, len(row.results), row.lost, _checkpoint(row)]
            difference = self.differences[rank - 2] if rank > 1 else [None] * len(_AGAINST_THE_WINNER)
            steps = [row.step, None] if _drop_step(row.jobs) is not None else [None, row.step]
            table.append([rank, *settings, *figures, *difference, *steps])
        return table

    def short_table(self) -> list[list[Any]]:
        """Returns the table for display, without the checkpoint column and the empty columns."""
        header, *rows = table = self.table()
        checkpoint = 1 + len(self.columns) + _FIGURES.index("checkpoint")
        filled = [
            at for at in range(len(header)) if at != checkpoint and any(row[at] is not None for row in rows)
        ]
        return [[row[at] for at in filled] for row in table] if rows else []

    def cautions(self) -> list[str]:
        """Returns the notes and warnings that a reader needs to interpret the table."""
        lines = []
        if any(row.step is not None for row in self.rows[1:]):
            lines.append(
                "A row with a step has its scores, and its difference from the first row, at that step."
            )
        if keys := self._unswept_differences():
            lines.append(f"Caution: beside the swept keys, the ranked jobs' configs differ in {_some(keys)}.")
        if apart := [
            self.setting_of(row.jobs[0]) for row in self.rows[1:] if scores_other_rows(row, self.rows[0])
        ]:
            lines.append(
                f"Caution: these were scored on other rows than the first, since a row's side follows from its content: {_some(apart)}. "
                "With data.group, it follows from the group alone."
            )
        if apart := [
            self.setting_of(row.jobs[0]) for row in self.rows[1:] if counts_other_tokens(row, self.rows[0])
        ]:
            lines.append(
                f"Caution: these count other tokens than the first, so their losses do not compare with it: {_some(apart)}."
            )
        return lines

    def _unswept_differences(self) -> list[str]:
        """Returns the unswept keys in which the ranked jobs' configs differ, as they do after an edit in conf/.

        A swept config group sets many keys, so only jobs with the same groups are compared.
        """
        kinds = defaultdict(list)
        for job, _ in (result for row in self.rows for result in row.results):
            config = {key: repr(value) for key, value in leaves(job.config)}
            kinds[tuple(job.settings.get(key) for key in self.swept if key not in config)].append(config)
        differing = {
            key
            for first, *others in kinds.values()
            for config in others
            for key in first.keys() & config.keys()  # an older run lacks some
            if first[key] != config[key]
        }
        return sorted(differing - {*self.swept, *INVOCATION_KEYS})

    def problems(self) -> list[str]:
        """Returns a line for each job that is not ranked, with its status and the reason."""
        lines = []
        for job in self.unranked:
            reason = f"it has no best {self.metric}" if job.has_finished else job.record.reason
            lines.append(
                f"{job.status}: {self.label(job)}" + (f": {reason.splitlines()[0]}" if reason else "")
            )
        return lines

    def winner(self, default_threads: int) -> list[str]:
        """Returns lines on the best setting: its scores, its checkpoint, and the command that reproduces it.

        The command names the job's thread count if that is not `default_threads`.
        """
        if not self.rows:
            return ["No job has a result."]
        row = self.rows[0]
        job, checkpoint = _example(row), _checkpoint(row)
        title = "Winner" if row.step is None else f"Ahead at step {row.step}"
        lines = [f"{title}: {self.setting_of(job)}, with {self.metric} {row.mean:.6g}{_mean_of(row)}"]
        if tested := _test_scores(row):
            lines.append(f"Its test, which had no say: {tested}{_mean_of(row)}")
        if row.step is None:
            lines.append(f"Checkpoint: {job.folder.path.parent / checkpoint if checkpoint else 'not kept'}")
        threads = job.record.starts[0].threads
        is_implied = threads == default_threads or "trainer.threads" in job.settings
        words = [*job.overrides, *([] if is_implied else [f"trainer.threads={threads}"])]
        return [*lines, f"Reproduce: {job.program} {' '.join(map(_for_a_shell, words))}"]

    def verdict(self) -> list[str]:
        """Returns one line on which settings can be told apart from the winner, or none if there is no result."""
        if len(self.rows) < 2:
            other = "No other setting has a result" if self._settings > 1 else "There is no other setting"
            return [f"{other} to compare it with."] if self.rows else []
        first = "the winner" if self.rows[0].step is None else "the one ahead"
        if all(difference.pairs < 2 for difference in self.differences):
            return [
                f"One repeat cannot tell whether {first} is really better. Sweep seed=0,1,2 or data.fold as well."
            ]
        close = [
            self._name(row, difference)
            for row, difference in zip(self.rows[1:], self.differences, strict=True)
            if not difference.is_clear
        ]
        if not close:
            return [f"Every other setting can be told apart from {first} at {CONFIDENCE:.0%}."]
        return [
            f"Without more repeats, these cannot be told apart from {first} at {CONFIDENCE:.0%}: {_some(close)}"
        ]

    def _name(self, row: Row, difference: Difference) -> str:
        notes = [] if row.step is None else [f"at step {row.step}"]
        notes += ["too few shared repeats"] if difference.pairs < 2 else []
        return self.setting_of(row.jobs[0]) + (f" ({', '.join(notes)})" if notes else "")

    def summary(self, default_threads: int) -> str:
        """Returns the text to print: the table, the cautions, the unranked jobs, the winner and the verdict."""
        lines = [aligned([show(cell) for cell in row] for row in self.short_table())]
        parts = lines, self.cautions(), self.problems(), self.winner(default_threads), self.verdict()
        return "\n\n".join("\n".join(part) for part in parts if part)

    def publish(self, sweep: SweepFolder) -> None:
        """Writes leaderboard.csv, and what TensorBoard's HParams page reads."""
        text = io.StringIO()
        write_rows(text, self.table())
        write_text(sweep.path / "leaderboard.csv", text.getvalue())
        write_hparams(sweep, self.jobs, self.swept, self.metric)


def _drop_step(repeats: Sequence[SweepJob]) -> int | None:
    """Returns the step at which a setting was dropped, or None if it was not, or was since continued to its end."""
    step = max((job.dropped_at for job in repeats if job.dropped_at is not None), default=None)
    was_continued = any(job.has_finished and not job.had_finished_by(step) for job in repeats)
    return None if was_continued and all(job.has_finished or job.has_broken_off for job in repeats) else step


def _standing_step(repeats: Sequence[SweepJob]) -> int | None:
    """Returns the step at which a setting is ranked: where it was dropped, None for its end, or its latest pause."""
    if (dropped := _drop_step(repeats)) is not None:
        return dropped
    if any(job.has_finished for job in repeats):
        return None
    return max((step for job in repeats if not job.has_broken_off for step in job.scored_steps), default=None)


def _example(row: Row) -> SweepJob:
    """Returns the job that stands for a row: the best seed of the first split. The best fold is only the easiest."""
    return min(row.results, key=lambda result: (result[0].repeat[:-1], row.criterion.cost(result[1])))[0]


def _checkpoint(row: Row) -> str:
    """Returns the row's best checkpoint, relative to the sweep's folder, or "" if it is unfinished or kept none."""
    if row.step is not None:
        return ""
    job = _example(row)
    assert job.record.best  # or the job would have no score
    path = job.folder.checkpoints / step_name(job.record.best["step"])
    return str(path.relative_to(job.folder.path.parent)) if path.exists() else ""


def _test_scores(row: Row) -> str:
    repeats = [job.record.metrics for job, _ in row.results]
    tags = (
        tag for tag in repeats[0] if tag.startswith("test/") and all(tag in metrics for metrics in repeats)
    )
    return ", ".join(f"{tag} {fmean(float(metrics[tag]) for metrics in repeats):.6g}" for tag in tags)


def _mean_of(row: Row) -> str:
    notes = [f"the mean of {len(row.results)} repeats"] if row.results[1:] else []
    notes += [f"{row.lost} lost"] if row.lost else []
    return f" ({'; '.join(notes)})" if notes else ""


def _some(names: Sequence[str]) -> str:
    return "; ".join([*names[:_NAMED], *([f"and {len(names) - _NAMED} more"] if names[_NAMED:] else [])])


def _spelt(job: SweepJob, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={job.settings[key]}" for key in keys if key in job.settings)


def _for_a_shell(word: str) -> str:
    """Quotes an override for a shell, in double quotes where that keeps Hydra's own single quotes readable."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def write_hparams(sweep: SweepFolder, jobs: Sequence[SweepJob], swept: Sequence[str], metric: str) -> None:
    """Writes the event files from which TensorBoard's HParams page shows each job's swept values."""
    from tensorboard.plugins.hparams import summary_v2 as hparams

    keys = swept or list(jobs[0].settings) or ["job"]
    numeric = {key for key in keys if all(_is_number(job.settings.get(key, "")) for job in jobs)}
    values = [
        {key: (float if key in numeric else str)(job.settings.get(key, "")) for key in keys} for job in jobs
    ]
    # The page hides the runs whose values lie outside a column's domain.
    domains = {key: sorted({settings[key] for settings in values}) for key in keys}
    columns = [hparams.HParam(key, hparams.Discrete(domain)) for key, domain in domains.items()]
    metrics = [hparams.Metric("best/value", display_name=f"best {metric}"), hparams.Metric("train/loss")]
    summaries = {sweep.path: hparams.hparams_config_pb(columns, metrics)}
    for job, settings in zip(jobs, values, strict=True):
        if job.folder.tensorboard.is_dir():
            summaries[job.folder.tensorboard] = hparams.hparams_pb(settings, trial_id=job.folder.path.name)
    for folder, summary in summaries.items():
        with replacing(folder / "events.out.tfevents.0.hparams") as temporary:
            # Step -1 keeps this record from being purged, since a run's own event file purges from step 0 on.
            temporary.write_bytes(events.header(0.0) + events.record(wall_time=0.0, step=-1, summary=summary))
