"""Ranks the settings of a sweep, or of any runs, and says which has won and how sure that is."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.files.tables import aligned, show
from steadytrain.files.trees import leaves
from steadytrain.ranking.comparable import counts_other_tokens, scores_other_rows
from steadytrain.ranking.intervals import CONFIDENCE, Difference
from steadytrain.ranking.results import Result
from steadytrain.ranking.rows import Row, common_criterion, ranked
from steadytrain.runs.folder import REPEAT_KEYS, step_name
from steadytrain.runs.settings import EARLIER, can_matter

_FIGURES = ("metric", "mean", "std", "count", "lost", "checkpoint")
_AGAINST_THE_WINNER = ("difference", "ci_low", "ci_high", "pairs")
_STEPS = ("dropped_at", "paused_at")
_NAMED = 10  # the most names that a message lists


class Leaderboard:
    """Settings, best first, each averaged over its repeats."""

    def __init__(self, jobs: Sequence[Result]) -> None:
        self.jobs = jobs
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        self.swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        self.columns = [key for key in self.swept if key not in REPEAT_KEYS]
        criterion = common_criterion(jobs)
        self.metric = criterion.metric
        groups = defaultdict(list)
        for job in jobs:
            groups[tuple(job.settings.get(key) for key in self.columns)].append(job)
        every_row = [Row(repeats, _standing_step(repeats), criterion) for repeats in groups.values()]
        self.rows = ranked(every_row)
        self.best_first = [
            *self.rows,
            *(row for row in every_row if not row.results),
        ]  # with those that have no result
        self.differences = [row.minus(self.rows[0], len(self.rows)) for row in self.rows[1:]]
        scored = {
            job.folder.path
            for row in self.rows
            for job in row.jobs
            if job.score(row.step) is not None and job.criterion == criterion
        }
        self.unranked = [job for job in jobs if job.folder.path not in scored]

    @property
    def has_branches(self) -> bool:
        """Whether any of the jobs is a branch, which cannot have another seed than its parent."""
        return any(job.record.branch for job in self.jobs)

    def label(self, job: Result) -> str:
        """Returns a job's name: its swept overrides, or its folder's name if it has none."""
        return label_of(job, self.swept) or job.folder.path.name

    def setting_of(self, job: Result) -> str:
        """Returns the name of a job's setting: its swept overrides, without those that only choose a repeat."""
        return label_of(job, self.columns) or unnamed(self.columns)

    def table(self) -> list[list[Any]]:
        """Returns the cells of leaderboard.csv: a header, and a row for each ranked setting."""
        table: list[list[Any]] = [["rank", *self.columns, *_FIGURES, *_AGAINST_THE_WINNER, *_STEPS]]
        for rank, row in enumerate(self.rows, 1):
            settings = [row.jobs[0].settings.get(key, "") for key in self.columns]
            checkpoint = path.relative_to(path.parents[2]).as_posix() if (path := _checkpoint(row)) else ""
            figures = [self.metric, row.mean, row.deviation, len(row.results), row.lost, checkpoint]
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
        if any(job.changed_at for job in self.jobs):
            lines.append(
                "A run that has changed a setting on its way counts only with its scores after the change."
            )
        if keys := self._unswept_differences():
            lines.append(
                f"Caution: beside the swept keys, the ranked jobs' configs differ in {some_of(keys)}."
            )
        if apart := [
            self.setting_of(row.jobs[0]) for row in self.rows[1:] if scores_other_rows(row, self.rows[0])
        ]:
            lines.append(
                f"Caution: these were scored on other rows than the winner, since a row's side follows from its content: {some_of(apart)}. "
                "With data.group, it follows from the group alone."
            )
        if apart := [
            self.setting_of(row.jobs[0]) for row in self.rows[1:] if counts_other_tokens(row, self.rows[0])
        ]:
            lines.append(
                f"Caution: these count other tokens than the winner, so their losses do not compare with it: {some_of(apart)}."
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
        return sorted(filter(can_matter, differing - {*self.swept}))

    def problems(self) -> list[str]:
        """Returns a line for each job that is not ranked, with its status and the reason."""
        lines = []
        for job in self.unranked:
            since = " since it changed its settings" if job.changes else ""
            reason = f"it has no best {self.metric}{since}" if job.has_finished else job.record.reason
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
        job = _example(row)
        title = "Winner" if row.step is None else f"Ahead at step {row.step}"
        lines = [f"{title}: {self.setting_of(job)}, with {self.metric} {row.mean:.6g}{_mean_of(row)}"]
        if tested := _test_scores(row):
            weights = " of the last weights" if any(job.was_tested_elsewhere for job in row.repeats) else ""
            lines.append(f"Its test{weights}, which had no say: {tested}{_mean_of(row)}")
        if row.step is None:
            lines.append(f"Checkpoint: {_checkpoint(row) or 'not kept'}")
        if command := job.command(default_threads):
            lines.append(f"Reproduce: {command}")
        return lines

    def verdict(self) -> list[str]:
        """Returns one line on which settings can be told apart from the winner, or none if there is no result."""
        if len(self.rows) < 2:
            other = "No other setting has a result" if self.best_first[1:] else "There is no other setting"
            return [f"{other} to compare it with."] if self.rows else []
        first = "the winner" if self.rows[0].step is None else "the one ahead"
        if all(difference.pairs < 2 for difference in self.differences):
            more = (
                "Branch parents of other seeds too."
                if self.has_branches
                else "Sweep seed=0,1,2 or data.fold as well."
            )
            return [f"One repeat cannot tell whether {first} is really better. {more}"]
        close = [
            self._name(row, difference)
            for row, difference in zip(self.rows[1:], self.differences, strict=True)
            if not difference.is_clear
        ]
        if not close:
            return [f"Every other setting can be told apart from {first} at {CONFIDENCE:.0%}."]
        return [
            f"Without more repeats, these cannot be told apart from {first} at {CONFIDENCE:.0%}: {some_of(close)}"
        ]

    def _name(self, row: Row, difference: Difference) -> str:
        notes = [] if row.step is None else [f"at step {row.step}"]
        notes += ["too few shared repeats"] if difference.pairs < 2 else []
        return self.setting_of(row.jobs[0]) + (f" ({', '.join(notes)})" if notes else "")

    def summary(self, default_threads: int) -> str:
        """Returns the text to print: the table, the cautions, the unranked jobs, the winner and the verdict."""
        lines = [aligned([show(cell) for cell in row] for row in self.short_table())]
        if any(row.step is not None for row in self.rows[1:]):
            lines.append(
                "\nA row with a step has its scores, and its difference from the first row, at that step."
            )
        parts = lines, self.cautions(), self.problems(), self.winner(default_threads), self.verdict()
        return "\n\n".join("\n".join(part) for part in parts if part)


def _drop_step(repeats: Sequence[Result]) -> int | None:
    """Returns the step at which a setting was dropped, or None if it was not, or was since continued to its end."""
    step = max((job.dropped_at for job in repeats if job.dropped_at is not None), default=None)
    was_continued = any(job.has_finished and not job.had_finished_by(step) for job in repeats)
    return None if was_continued and all(job.has_finished or job.has_broken_off for job in repeats) else step


def _standing_step(repeats: Sequence[Result]) -> int | None:
    """Returns the step at which a setting is ranked: where it was dropped, None for its end, or its latest pause."""
    if (dropped := _drop_step(repeats)) is not None:
        return dropped
    if any(job.has_finished for job in repeats):
        return None
    return max((step for job in repeats if not job.has_broken_off for step in job.pauses), default=None)


def _example(row: Row) -> Result:
    """Returns the job that stands for a row: the best seed of the first split. The best fold is only the easiest."""
    return min(row.results, key=lambda result: (result[0].repeat[:-1], row.criterion.cost(result[1])))[0]


def _checkpoint(row: Row) -> Path | None:
    """Returns the checkpoint that gave the row's example its score, unless the row is unfinished or it is gone."""
    job = _example(row)
    if row.step is not None or not job.best:
        return None
    path = job.folder.checkpoints / step_name(job.best["step"])
    return path if path.exists() else None


def _test_scores(row: Row) -> str:
    tags = [tag for tag in row.results[0][0].scores if tag.startswith("test/")]
    whole = {tag: values for tag in tags if len(values := row.values(tag)) == len(row.results)}
    return ", ".join(f"{tag} {sum(values.values()) / len(values):.6g}" for tag, values in whole.items())


def _mean_of(row: Row) -> str:
    notes = [f"the mean of {len(row.results)} repeats"] if row.results[1:] else []
    notes += [f"{row.lost} lost"] if row.lost else []
    return f" ({'; '.join(notes)})" if notes else ""


def some_of(names: Sequence[str], most: int = _NAMED) -> str:
    """Returns the first `most` names for a message, and says how many more there are."""
    return "; ".join([*names[:most], *([f"and {len(names) - most} more"] if names[most:] else [])])


def unnamed(keys: Sequence[str]) -> str:
    """Returns a name for the setting that has none of the keys in which the settings differ."""
    return "the only setting" if not keys else "without a change" if keys == [EARLIER] else "the defaults"


def label_of(job: Result, keys: Sequence[str]) -> str:
    """Returns a job's values for these keys, as they would be typed."""
    values = {key: job.settings[key] for key in keys if key in job.settings}
    return " ".join(f"({value})" if key == EARLIER else f"{key}={value}" for key, value in values.items())
