"""How sure the difference between two settings is. docs/sweeps.md cites the methods."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean, variance
from typing import Any, NamedTuple

from steadytrain.ranking.results import Repeat

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """The mean difference between paired scores, with its confidence interval if there are two pairs or more."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: int = 0

    @property
    def is_clear(self) -> bool:
        """Whether there is an interval, and it leaves out zero."""
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def paired_difference(
    scores: Mapping[Repeat, float], winners: Mapping[Repeat, float], settings: int, held_out_share: float
) -> Difference:
    """Returns `scores` minus `winners`, over the repeats that both have. `settings` counts all that competed."""
    differences = {repeat: score - winners[repeat] for repeat, score in scores.items() if repeat in winners}
    if not differences or not all(map(math.isfinite, differences.values())):
        return Difference(pairs=len(differences))
    mean, pairs = fmean(differences.values()), len(differences)
    if pairs == 1:
        return Difference(mean, pairs=pairs)
    from scipy.special import stdtrit  # the quantiles of scipy.stats.t, which takes a second to import

    # Of the k(k-1)/2 pairs of settings, the scores themselves choose the k-1 that are shown. Benjamini and Yekutieli
    # allow for that by shrinking the share of misses in the same proportion.
    misses = (1 - CONFIDENCE) * 2 / settings
    # Each source of doubt has its own quantile, after Banerjee. Pooling their degrees of freedom misses too often.
    margin = math.hypot(
        *(
            float(stdtrit(count - 1, 1 - misses / 2)) * math.sqrt(squared_error)
            for squared_error, count in _sources_of_doubt(differences, held_out_share)
        )
    )
    return Difference(mean, mean - margin, mean + margin, pairs)


def _sources_of_doubt(
    differences: Mapping[Repeat, float], held_out_share: float
) -> Iterator[tuple[float, int]]:
    """Yields the variance that the data's splits, and then the seeds, add to the mean, each with their number."""
    by_cut = _means(differences, lambda repeat: (repeat.split_seed, repeat.fold))
    by_seed = _means(differences, lambda repeat: repeat.seed)
    if len(by_cut) > 1:
        # Cuts share most of their rows, so they agree more than new data would. This is Nadeau and Bengio's correction.
        inflation = 1 / len(by_cut) + held_out_share / (1 - held_out_share)
        yield variance(by_cut) * inflation, len(by_cut)
    # A seed's luck is the same in every cut that it is used with, so the cuts' spread does not show it.
    if len(by_seed) > 1 and (len(by_cut) == 1 or len(by_seed) < len(differences)):
        yield variance(by_seed) / len(by_seed), len(by_seed)


def _means(differences: Mapping[Repeat, float], key: Callable[[Repeat], Any]) -> list[float]:
    groups = defaultdict(list)
    for repeat, difference in differences.items():
        groups[key(repeat)].append(difference)
    return list(map(fmean, groups.values()))
