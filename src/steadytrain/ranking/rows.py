"""Ranks settings by their repeats' scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import stdev

from steadytrain.ranking.intervals import Difference, paired_difference
from steadytrain.ranking.results import Repeat, Result
from steadytrain.runs.best import Criterion


@dataclass(frozen=True)
class Row:
    """One setting's repeats, as they stood at one step."""

    jobs: Sequence[Result]
    step: int | None  # None for their end
    criterion: Criterion

    @cached_property
    def results(self) -> list[tuple[Result, float]]:
        """The jobs that have a score, with it, in the order of their repeats. A repeat with two names counts once."""
        found = {
            job.repeat: (job, score)
            for job in self.jobs
            if (score := job.score(self.step)) is not None and job.criterion == self.criterion
        }
        return [found[repeat] for repeat in sorted(found)]

    @cached_property
    def repeats(self) -> list[Result]:
        """The jobs that a table counts. Those that do not validate have no score, and count once they have finished."""
        unscored = {job.repeat: job for job in self.jobs if job.has_finished and not job.record.best}
        return [job for job, _ in self.results] or list(unscored.values())

    @cached_property
    def drawn(self) -> list[Result]:
        """The jobs whose curves go into the row's mean: one for each repeat, whether or not it has a score."""
        begun = [job for job in self.jobs if job.config and job.status != "outdated"]
        return list({job.repeat: job for job in (*begun, *self.repeats)}.values())

    @property
    def standing(self) -> tuple[float, bool]:
        """What ranks before the score, lowest first: how far the row has come, and whether it has lost a job."""
        # The mean of the repeats that survived would flatter an unstable setting.
        return -(math.inf if self.step is None else self.step), self.lost > 0

    def values(self, tag: str) -> dict[Repeat, float]:
        """Returns a tag's value for each repeat that has one, at the step of that repeat's score."""
        if tag == self.criterion.metric and self.results:
            return {job.repeat: score for job, score in self.results}
        # The other tags of a run that has gone on since are those of a later best.
        there = [
            job for job in self.repeats if job.had_finished_by(self.step) or job.record.step == self.step
        ]
        return {job.repeat: job.scores[tag] for job in there if tag in job.scores}

    @property
    def mean(self) -> float:
        """The mean of the scores. There must be at least one."""
        return sum(score for _, score in self.results) / len(self.results)

    @property
    def deviation(self) -> float | None:
        """The standard deviation of the scores, or None unless there are two or more and all are finite."""
        scores = [score for _, score in self.results]
        return stdev(scores) if len(scores) > 1 and all(map(math.isfinite, scores)) else None

    @property
    def lost(self) -> int:
        """How many of the jobs failed or diverged before they had a score at this step."""
        return sum(job.is_lost(self.step) for job in self.jobs)

    def minus(self, other: "Row", settings: int, tag: str | None = None) -> Difference:
        """Returns this row's values minus another's, at the step that both have reached. `settings` have competed."""
        share = max(row.repeats[0].held_out_share for row in (self, other))
        step = min((row.step for row in (self, other) if row.step is not None), default=None)
        own, others = (replace(row, step=step).values(tag or self.criterion.metric) for row in (self, other))
        return paired_difference(own, others, settings, share)


def common_criterion(jobs: Iterable[Result]) -> Criterion:
    """Returns the criterion of the first job with a score. Jobs with another criterion are not ranked."""
    scored = (job for job in jobs if job.pauses or job.score() is not None)
    return next((job.criterion for job in scored), Criterion("val/loss", "min"))


def ranked(rows: Iterable[Row]) -> list[Row]:
    """Returns the rows that have a result: the furthest first, then those that lost no job, then by mean score."""
    return sorted(
        (row for row in rows if row.results), key=lambda row: (row.standing, row.criterion.cost(row.mean))
    )
