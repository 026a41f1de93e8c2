"""Ranks settings by their repeats' scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import stdev

from steadytrain.runs.best import Criterion
from steadytrain.sweeps.folder import Repeat, SweepJob
from steadytrain.sweeps.intervals import Difference, paired_difference


@dataclass(frozen=True)
class Row:
    """One setting's repeats, as they stood at one step."""

    jobs: Sequence[SweepJob]
    step: int | None  # None for their end
    criterion: Criterion

    @cached_property
    def results(self) -> list[tuple[SweepJob, float]]:
        """The jobs that have a score, with it, in the order of their repeats. A repeat with two names counts once."""
        found = {
            job.repeat: (job, score)
            for job in self.jobs
            if (score := job.score(self.step)) is not None and job.criterion == self.criterion
        }
        return [found[repeat] for repeat in sorted(found)]

    @property
    def scores(self) -> dict[Repeat, float]:
        """The score of each repeat that has one."""
        return {job.repeat: score for job, score in self.results}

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

    def minus(self, winner: "Row", settings: int) -> Difference:
        """Returns this row's scores minus the winner's, at this row's step. `settings` counts all that competed."""
        share = max(row.results[0][0].held_out_share for row in (self, winner))
        return paired_difference(
            self.scores, Row(winner.jobs, self.step, self.criterion).scores, settings, share
        )


def common_criterion(jobs: Iterable[SweepJob]) -> Criterion:
    """Returns the criterion of the first job with a score. Jobs with another criterion are not ranked."""
    scored = (job for job in jobs if job.scored_steps or job.score() is not None)
    return next((job.criterion for job in scored), Criterion("val/loss", "min"))


def ranked(rows: Iterable[Row]) -> list[Row]:
    """Returns the rows that have a result: the furthest first, then those that lost no job, then by mean score."""

    def place(row: Row) -> tuple[float, bool, float]:
        # The mean of the repeats that survived would flatter an unstable setting.
        return -(math.inf if row.step is None else row.step), row.lost > 0, row.criterion.cost(row.mean)

    return sorted((row for row in rows if row.results), key=place)
