"""Batches of sentence pairs of similar length, which need little padding."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from steadytrain.contracts import Batch, Shard
from steadytrain.data.streams import IndexedStream, generator, share


class Sentences:
    """A sequence of ids in which `eos` ends each sentence, and counts as part of it."""

    def __init__(self, ids: np.ndarray, eos: int) -> None:
        self._ids, self._eos = ids, eos
        blocks = range(0, len(ids), 2**24)
        ends = np.concatenate([np.flatnonzero(ids[at : at + 2**24] == eos) + at + 1 for at in blocks])
        self.lengths = np.diff(ends, prepend=0)
        self._starts = ends - self.lengths

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self._ids[at : at + length] for at, length in zip(self._starts, self.lengths, strict=True))

    def padded(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns the chosen sentences as rows padded with `eos`, and a mask that is True at real tokens."""
        columns = np.arange(self.lengths[indices].max())
        mask = columns < self.lengths[indices, None]
        rows = np.where(mask, self._ids.take(self._starts[indices, None] + columns, mode="clip"), self._eos)
        return torch.from_numpy(rows.astype(np.int64)), torch.from_numpy(mask)


class Buckets(IndexedStream):
    """Batches of the `kept` pairs, grouped by length. `limits` are a batch's sentences and, overriding that, tokens.

    With a seed, pairs of equal lengths are dealt out anew in each pass, and the batches are shuffled.
    """

    def __init__(
        self,
        source: Sentences,
        target: Sentences,
        kept: np.ndarray,
        limits: tuple[int, int | None],
        shard: Shard,
        seed: int | None,
    ) -> None:
        super().__init__()
        self._source, self._target, self._kept, self._shard, self._seed = source, target, kept, shard, seed
        sentences, tokens = limits
        if tokens is None:
            self._cuts = list(range(sentences, len(kept), sentences))
        else:
            order = self._by_length(kept)
            self._cuts = _token_cuts(np.maximum(source.lengths[order], target.lengths[order]), tokens)

    def _by_length(self, indices: np.ndarray) -> np.ndarray:
        source, target = self._source.lengths[indices], self._target.lengths[indices]
        # Source lengths rise and fall in turn, so that a batch across two target lengths stays even.
        return indices[np.lexsort((np.where(target % 2, -source, source), target))]

    def length(self, pass_index: int) -> int:
        return len(self._cuts) + 1

    def plan(self, pass_index: int) -> Sequence[np.ndarray]:
        if self._seed is None:
            return np.split(self._by_length(self._kept), self._cuts)
        random = generator(self._seed, "order", pass_index)
        batches = np.split(self._by_length(random.permutation(self._kept)), self._cuts)
        return [batches[index] for index in random.permutation(len(batches))]

    def make(self, entry: np.ndarray) -> Batch:
        indices, filler = share(entry, self._shard)
        source, source_mask = self._source.padded(indices)
        target, target_mask = self._target.padded(indices)
        # Found here, on the host, so that the step need not wait for a GPU to count them.
        real = target_mask.flatten().nonzero()[:, 0]
        data = {"source": source, "source_mask": source_mask, "target": target, "real": real}
        return Batch(data, indices.tolist(), filler=filler)


def _token_cuts(lengths: np.ndarray, budget: int) -> list[int]:
    """Returns where batches start, so that no padded side is over `budget` tokens, unless it is a single pair."""
    cuts, start, longest = [], 0, 0
    for index, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        if index > start and longest * (index - start + 1) > budget:
            cuts.append(index)
            start, longest = index, length
    return cuts
