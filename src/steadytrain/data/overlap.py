"""Measures how many of one dataset's samples are also in another."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from steadytrain.data.plain_samples import (
    chance_of_a_copy,
    key_of_inputs,
    numbers_in,
    plain_samples_of,
    seconds_to_read,
    spread,
)
from steadytrain.data.stream_reader import Keeper, first_rows
from steadytrain.data.streams import generator, time_limit

_HARMLESS = 0.1  # an overlap that is tolerated, since public corpora share a few rows among their splits
_ROWS_OF_A_STREAM = 4000
_NUMBERS, _MOST_SMALL_SAMPLES = 256, 50_000
_GLANCE_SECONDS = 0.1


class Sampled(NamedTuple):
    """The keys and a few numbers of some of a dataset's samples, for comparing it with another dataset."""

    keys: np.ndarray
    numbers: Sequence[np.ndarray]  # a few from each sample's inputs
    size: int  # of the whole dataset; for a stream, the rows that were read


def _noted(sample: Any) -> tuple[int, np.ndarray]:
    return key_of_inputs(sample), numbers_in(sample, _NUMBERS)


def _sampled(notes: Sequence[tuple[int, np.ndarray]], size: int) -> Sampled:
    return Sampled(np.array([key for key, _ in notes], np.uint64), [numbers for _, numbers in notes], size)


def sampled(dataset: Any, name: str, largest: int) -> Sampled:
    """Reads a random subset of a dataset, or the first rows of a stream.

    The subset is so large that two of them, from a table of `largest` rows, would have about a hundred rows in
    common.
    """
    if isinstance(dataset, IterableDataset):
        return _sampled(notes := first_rows(Keeper(dataset), _ROWS_OF_A_STREAM, _noted, name), len(notes))
    ((_, first),) = plain_samples_of(dataset, [0], name)
    is_small = 0 < len(numbers_in(first, 2**20)) < _NUMBERS  # and so quick to read
    count = min(len(dataset), max(_MOST_SMALL_SAMPLES if is_small else 2000, 10 * math.isqrt(largest)))
    indices = np.sort(generator("overlap", name).choice(len(dataset), count, replace=False)).tolist()
    return _sampled([_noted(sample) for _, sample in plain_samples_of(dataset, indices, name)], len(dataset))


def glanced_at(dataset: Any, name: str) -> Sampled | None:
    """Reads all of a dataset's samples if that takes only a moment, and otherwise returns None."""
    if isinstance(dataset, IterableDataset) or len(dataset) > _MOST_SMALL_SAMPLES:
        return None
    notes, has_time = [], time_limit(10 * _GLANCE_SECONDS)
    with suppress(Exception):  # training reports a sample that cannot be read, in its turn
        if seconds_to_read(dataset, name) * len(dataset) > _GLANCE_SECONDS:
            return None
        with closing(plain_samples_of(dataset, range(len(dataset)), name)) as samples:
            notes = [_noted(sample) for _, sample in takewhile(lambda _: has_time(), samples)]
    return _sampled(notes, len(notes)) if len(notes) == len(dataset) else None


def shared_part(held_out: Sampled, train: Sampled) -> float:
    """Estimates, from the samples that were read, the share of held-out samples that are in the training set."""
    keys, counts = np.unique(train.keys, return_counts=True)
    # Only matches of keys met once are scaled up to the whole set. A key met twice is common, and implies no others.
    rare, common = (np.isin(held_out.keys, keys[is_so]).sum() for is_so in (counts == 1, counts > 1))
    copies = common + rare * (train.size / len(train.keys) if rare > 2 else 1)
    return min(1.0, max(float(copies) / max(1, len(held_out.keys)), _near_copies(held_out, train)))


def _near_copies(held_out: Sampled, train: Sampled) -> float:
    """Returns the share that are copies but for scaling or noise: far nearer to one training sample than to the next.

    Chance makes that so for up to a third, where the samples lie along a line. So less than half counts as none.
    """
    sets = [
        [side.numbers[at] for at in np.unique(side.keys, return_index=True)[1]] for side in (held_out, train)
    ]
    widths = {len(numbers) for rows in sets for numbers in rows}
    if len(widths) != 1 or min(widths) < 4 or min(map(len, sets)) < 30:
        return 0.0
    held, trained = (torch.from_numpy(np.stack(rows)).double() for rows in sets)
    held, trained = (((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0, 0, 0) for rows in (held, trained))
    nearest = torch.cdist(held[:128], trained).topk(2, largest=False).values
    share = float((nearest[:, 0] < 0.3 * nearest[:, 1]).double().mean())
    return share if share > 0.5 else 0.0


def is_leak(share: float, held_out: Sampled, train: Any, size: int) -> bool:
    """Returns whether an overlap of `share` is more than a few rows, and more than chance would give."""
    if share <= _HARMLESS or share * held_out.size < 3:
        return False
    if isinstance(train, IterableDataset):
        samples: Any = first_rows(Keeper(train), 1000, lambda sample: sample, "train")
    else:
        samples = (sample for _, sample in plain_samples_of(train, spread(size, 1000), "train"))
    return share > _HARMLESS + 1.2 * chance_of_a_copy(samples, size)
