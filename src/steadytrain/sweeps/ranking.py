"""Ranks settings by their repeats' scores, and tells how sure the difference between two of them is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from steadytrain.runs.best import Criterion
from steadytrain.sweeps.folder import SweepJob

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """A mean over pairs of scores, with its interval if there are two or more."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: int = 0

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def paired_difference(scores: Mapping[Any, float], others: Mapping[Any, float]) -> Difference:
    """`scores` minus `others`, over the repeats that both have, with Student's t interval."""
    differences = [score - others[repeat] for repeat, score in scores.items() if repeat in others]
    if not differences or not all(map(math.isfinite, differences)):
        return Difference(pairs=len(differences))
    mean, pairs = fmean(differences), len(differences)
    if pairs == 1:
        return Difference(mean, pairs=pairs)
    from scipy.special import stdtrit  # the quantiles of scipy.stats.t, which takes a second to import

    margin = float(stdtrit(pairs - 1, (1 + CONFIDENCE) / 2)) * stdev(differences) / math.sqrt(pairs)
    return Difference(mean, mean - margin, mean + margin, pairs)


@dataclass(frozen=True)
class Row:
    """One setting's repeats, as they stood at one step."""

    jobs: Sequence[SweepJob]
    step: int | None  # None for their end
    criterion: Criterion

    @cached_property
    def results(self) -> list[tuple[SweepJob, float]]:
        """Of the jobs that have one, in the order of their repeats. The same repeat under two names counts once."""
        found = {
            job.repeat: (job, score)
            for job in self.jobs
            if (score := job.score(self.step)) is not None and job.criterion == self.criterion
        }
        return [found[repeat] for repeat in sorted(found)]

    @property
    def scores(self) -> dict[tuple[str, ...], float]:
        """By repeat."""
        return {job.repeat: score for job, score in self.results}

    @property
    def mean(self) -> float:
        return sum(score for _, score in self.results) / len(self.results)

    @property
    def deviation(self) -> float | None:
        scores = [score for _, score in self.results]
        return stdev(scores) if len(scores) > 1 and all(map(math.isfinite, scores)) else None

    @property
    def lost(self) -> int:
        return sum(job.is_lost(self.step) for job in self.jobs)

    def minus(self, other: "Row") -> Difference:
        """Both are taken at this row's step."""
        return paired_difference(self.scores, Row(other.jobs, self.step, self.criterion).scores)


def common_criterion(jobs: Iterable[SweepJob]) -> Criterion:
    """That of the first job with a score. Jobs with another are not ranked."""
    scored = (job for job in jobs if job.scored_steps or job.score() is not None)
    return next((job.criterion for job in scored), Criterion("val/loss", "min"))


def ranked(rows: Iterable[Row]) -> list[Row]:
    """Those with a result: the furthest first, and the best first among those of one step."""

    def place(row: Row) -> tuple[float, bool, float]:
        # The mean of the repeats that survived would flatter an unstable setting.
        return -(math.inf if row.step is None else row.step), row.lost > 0, row.criterion.cost(row.mean)

    return sorted((row for row in rows if row.results), key=place)
