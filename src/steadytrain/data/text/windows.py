"""Windows over one long sequence of tokens, for language models."""

from collections.abc import Sequence

import numpy as np
import torch

from steadytrain.contracts import Batch, Shard
from steadytrain.data.streams import IndexedStream, generator, share

IGNORED = -100


def _batch(tokens: np.ndarray, starts: np.ndarray, length: int, shard: Shard) -> Batch:
    """Returns the windows at `starts`, which are also the samples' indices. Targets past the end are ignored."""
    starts, filler = share(starts, shard)
    positions = starts[:, None] + np.arange(length + 1)
    window = torch.from_numpy(tokens.take(positions, mode="clip").astype(np.int64))
    beyond = positions[:, 1:] >= len(tokens)
    data = {
        "input": window[:, :-1],
        "target": window[:, 1:].masked_fill(torch.from_numpy(beyond), IGNORED),
        "count": int(beyond.size - beyond.sum()),
    }
    return Batch(data, starts.tolist(), filler=filler)


class ContiguousWindows(IndexedStream):
    """Cuts the text into `rows` rows, each of which a batch continues. Every token but the first is a target once.

    With `vary_seed`, the windows' lengths vary, and each batch scales the learning rate by its relative length.
    """

    def __init__(
        self, tokens: np.ndarray, rows: int, window: int, shard: Shard, vary_seed: int | None
    ) -> None:
        super().__init__()
        self._tokens, self._window, self._shard, self._vary_seed = tokens, window, shard, vary_seed
        self._row_length = -(-(len(tokens) - 1) // rows)
        self._row_starts = np.arange(0, len(tokens) - 1, self._row_length)

    def plan(self, pass_index: int) -> Sequence[tuple[int, int]]:
        if self._vary_seed is None:
            edges = np.arange(0, self._row_length, self._window)
        else:
            edges = np.cumsum([0, *self._lengths(self._vary_seed, pass_index)])
            edges = edges[edges < self._row_length]
        return list(zip(edges.tolist(), np.diff(edges, append=self._row_length).tolist(), strict=True))

    def _lengths(self, seed: int, pass_index: int) -> list[int]:
        """Draws AWD-LSTM's lengths: normal around the window (or, one time in 20, half of it), and at least 5."""
        random, lengths, total = generator(seed, "windows", pass_index), [], 0
        while total < self._row_length:
            centres = np.where(random.random(1024) < 0.95, self._window, self._window / 2)
            drawn = np.maximum(5, random.normal(centres, 5).astype(int))
            lengths += drawn.tolist()
            total += drawn.sum()
        return lengths

    def make(self, entry: tuple[int, int]) -> Batch:
        offset, length = entry
        batch = _batch(self._tokens, self._row_starts + offset, length, self._shard)
        batch.fresh = offset == 0
        if self._vary_seed is not None:
            batch.lr_scale = length / self._window
        return batch


class ShuffledWindows(IndexedStream):
    """Windows in random order, from an offset that moves with each pass. No state is carried."""

    def __init__(self, tokens: np.ndarray, rows: int, window: int, shard: Shard, seed: int) -> None:
        super().__init__()
        self._tokens, self._rows, self._window, self._shard, self._seed = tokens, rows, window, shard, seed
        self._count = max(1, len(tokens) // window - 1)

    def length(self, pass_index: int) -> int:
        return -(-self._count // self._rows)

    def plan(self, pass_index: int) -> Sequence[np.ndarray]:
        random = generator(self._seed, "order", pass_index)
        offset = random.integers(min(self._window, max(1, len(self._tokens) - self._window)))
        starts = offset + self._window * random.permutation(self._count)
        return np.split(starts, range(self._rows, self._count, self._rows))

    def make(self, entry: np.ndarray) -> Batch:
        batch = _batch(self._tokens, entry, self._window, self._shard)
        batch.fresh = True
        return batch
