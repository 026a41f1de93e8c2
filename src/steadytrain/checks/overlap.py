"""`split-overlap`: held-out samples must not also be in the training set."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from steadytrain.checks.bench import Result, found, inapplicable, ok
from steadytrain.contracts import Data, Shard
from steadytrain.data import Datasets
from steadytrain.data.row_keys import content_key
from steadytrain.tensors import tensors_in

_TRAIN_SECONDS, _HELD_OUT_SECONDS = 15.0, 3.0


class _Reading:
    """A split's samples as digests, for as long as there is time."""

    def __init__(self, data: Data, split: str, seconds: float) -> None:
        self._data, self._split, self._seconds = data, split, seconds
        self.count, self.is_whole = 0, True

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        samples, deadline = self._data.plain_samples(self._split), time.monotonic() + self._seconds
        for index, content in self._rows_of_batches() if samples is None else samples:
            if time.monotonic() > deadline:
                self.is_whole = False
                return
            self.count += 1
            yield index, content_key(content)

    def _rows_of_batches(self) -> Iterable[tuple[Any, Any]]:
        stream = self._data.stream(self._split, 0, Shard())
        try:
            for batch in stream.one_pass():
                columns = [
                    tensor for tensor in tensors_in(batch.data) if tensor.shape[:1] == (len(batch.samples),)
                ]
                if not columns:
                    return
                yield from zip(batch.samples, zip(*columns, strict=True), strict=True)
        finally:
            stream.close()

    def __str__(self) -> str:
        return f"{'the' if self.is_whole else 'the first'} {self.count:,}"


def check_overlap(data: Data) -> Result:
    """Looks for held-out samples with the same content as a training sample, for as long as time allows."""
    if not (splits := [split for split in data.splits if split != "train"]):
        return inapplicable("the data has no held-out split")
    readings = {split: _Reading(data, split, _HELD_OUT_SECONDS) for split in splits}
    train, held_out = _Reading(data, "train", _TRAIN_SECONDS), defaultdict(list)
    # For each split, a sample's index in training by its index there.
    shared: dict[str, dict[Any, Any]] = {split: {} for split in splits}
    for split, reading in readings.items():
        for index, digest in reading:
            held_out[digest].append((split, index))
    for place, digest in train:
        for split, index in held_out.pop(digest, ()):
            shared[split][index] = place
    if not (train.count and any(reading.count for reading in readings.values())):
        return inapplicable(f"there are no {data.plain_samples_are} to compare")
    unit = data.plain_samples_are
    among = "the training set" if train.is_whole else f"{train} of the training set"
    lines = [
        f"{len(pairs):,} of {readings[split]} {unit} in {split} ({len(pairs) / readings[split].count:.2%}) are also in "
        f"{among}; for example, {split}[{min(pairs)}] is train[{pairs[min(pairs)]}]."
        for split, pairs in shared.items()
        if pairs
    ]
    if not lines and (plain := _unlike_training(data, splits)):
        return inapplicable(
            f"training samples are augmented at random and those in {plain[0]} are not, so a copy need not show. "
            "Run check once with the augmentation off"
        )
    if not lines:
        read = " or ".join(f"{reading} in {split}" for split, reading in readings.items())
        return ok(f"none of {read} is among {train} training {unit}")
    return found(
        " ".join(lines),
        "Scores on those are too good. Remove duplicates before you split; or for a public corpus, report the share.",
    )


def _unlike_training(data: Data, splits: list[str]) -> list[str]:
    """Returns the splits that are not augmented at random although the training set is."""
    if not (isinstance(data, Datasets) and data.draws_random_numbers("train")):
        return []
    return [split for split in splits if not data.draws_random_numbers(split)]
