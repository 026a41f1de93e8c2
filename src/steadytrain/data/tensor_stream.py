"""Batches from a plain `TensorDataset`, which has no per-sample code to run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steadytrain.contracts import Batch, Shard
from steadytrain.data.streams import IndexedStream, Order, share

# Small batches are gathered many at a time, since each gather has a fixed cost.
_BLOCK_BYTES = 2**18


class TensorStream(IndexedStream):
    """Batches of a `TensorDataset`, gathered from its tensors without a call for each sample."""

    def __init__(
        self, tensors: Sequence[Tensor], order: Order, size: int, drop_last: bool, shard: Shard
    ) -> None:
        super().__init__()
        self._tensors, self._order, self._size, self._shard = tensors, order, size, shard
        self._length = order.batch_count(size, drop_last)
        self._block = max(1, min(256, _BLOCK_BYTES // (size * sum(tensor[0].nbytes for tensor in tensors))))
        self._ordered = (-1, torch.empty(0))
        self._ready: dict[tuple[int, int], tuple[list[int], tuple[Tensor, ...]]] = {}

    def plan(self, pass_index: int) -> Sequence[int]:
        return range(self._length)

    def make(self, entry: int) -> Batch:
        if (self._pass, entry) not in self._ready:
            self._gather_from(entry)
        samples, data = self._ready.pop((self._pass, entry))
        if self._shard.processes == 1:
            return Batch(list(data), samples)
        samples, filler = share(samples, self._shard)
        return Batch([share(tensor, self._shard)[0] for tensor in data], samples, filler=filler)

    def _gather_from(self, first: int) -> None:
        if self._ordered[0] != self._pass:
            self._ordered = (self._pass, torch.from_numpy(self._order.indices(self._pass)))
        size = self._size
        indices = self._ordered[1][first * size : (first + self._block) * size]
        parts = zip(
            *(
                tensor.index_select(0, indices.to(tensor.device)).unsafe_split(size)
                for tensor in self._tensors
            ),
            strict=True,
        )
        listed = indices.tolist()
        self._ready = {
            (self._pass, first + at): (listed[at * size : (at + 1) * size], data)
            for at, data in enumerate(parts)
        }
