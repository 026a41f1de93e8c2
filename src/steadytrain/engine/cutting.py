"""Cuts a batch in two, for the probe."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from steadytrain.contracts import Batch, Data, Shard, State

Cut = tuple[Batch, list[Batch]]  # a batch, and its pieces


def sliced(batch: Batch) -> Cut:
    """Cuts each array along its first axis that is as long as the batch, and raises if one has none.

    The pieces keep the batch's padding. They are of unequal size, or a mean of their means would pass for the
    batch's. A single sample is doubled.
    """
    size = len(batch.samples)
    rows = list(range(size)) if size > 1 else [0, 0]
    first = min(len(rows) // 3 + 1, len(rows) - 1) + (len(rows) == 6)
    whole, *pieces = (
        replace(batch, data=_take(batch.data, some, size), samples=some)
        for some in (rows, rows[:first], rows[first:])
    )
    return whole, pieces


def _take(value: Any, rows: list[int], size: int) -> Any:
    if isinstance(value, Tensor | np.ndarray) and size in value.shape:
        return value[(slice(None),) * value.shape.index(size) + (rows,)]
    if isinstance(value, Mapping):
        taken = {key: _take(one, rows, size) for key, one in value.items()}
        return type(value)(taken) if isinstance(value, UserDict) else taken
    if isinstance(value, list | tuple):
        if len(value) == size and not all(map(_is_column, value, [size] * size)):
            return [value[row] for row in rows]
        columns = [_take(one, rows, size) for one in value]
        return value._make(columns) if hasattr(value, "_make") else type(value)(columns)
    if value is None or isinstance(value, str):
        return value
    raise ValueError("This has no row for each sample.")


def _is_column(value: Any, size: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,)


def collated_apart(data: Data, split: str, seed: int, shard: Shard, position: State) -> Iterator[Batch]:
    """Yields the two pieces of the batch at that position, as twice as many processes would get them."""
    for half in (0, 1):
        with closing(data.stream(split, seed, Shard(2 * shard.rank + half, 2 * shard.processes))) as stream:
            stream.load_state_dict(dict(position))
            yield next(stream)
