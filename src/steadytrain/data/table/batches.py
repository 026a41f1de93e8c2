"""Batches of a table's rows: of features, or of texts that a pretrained model's tokenizer has read."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadytrain.contracts import Batch, Shard
from steadytrain.data.streams import IndexedStream, Order, generator, share
from steadytrain.data.table.encoder import Encoder

_TEXTS_AT_ONCE = 4096
_BATCHES_SORTED_TOGETHER = 50  # more would pad less, and leave a batch's rows less to chance


class Features:
    """The parsed values of some rows. They are encoded a batch at a time, since a category becomes many inputs."""

    def __init__(self, values: np.ndarray, encoder: Encoder) -> None:
        self.values, self._encoder = values, encoder

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        return self._encoder(torch.from_numpy(self.values[rows]))


class Texts:
    """The tokens of each row's text, or pair of texts. They are padded a batch at a time."""

    def __init__(self, columns: Sequence[Any], tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        parts: dict[str, list[np.ndarray]] = {}
        lengths: list[int] = []
        for start in range(0, len(columns[0]), _TEXTS_AT_ONCE):
            texts = [column[start : start + _TEXTS_AT_ONCE].to_pylist() for column in columns]
            encoded = tokenizer(*texts, truncation=True, max_length=max_length, return_attention_mask=True)
            for name, rows in encoded.items():
                parts.setdefault(name, []).append(np.fromiter(chain.from_iterable(rows), np.int32))
            lengths += map(len, encoded["input_ids"])
        self._fields = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        self.lengths = np.array(lengths)
        self._starts = np.cumsum(self.lengths) - self.lengths

    def tokens_of(self, row: int) -> np.ndarray:
        """Returns a row's token ids, without padding."""
        return self._fields["input_ids"][self._starts[row] :][: self.lengths[row]]

    def __getitem__(self, rows: np.ndarray) -> dict[str, Tensor]:
        columns = np.arange(max(1, self.lengths[rows].max()))
        is_real, places = columns < self.lengths[rows, None], self._starts[rows, None] + columns
        padding = {"input_ids": self._tokenizer.pad_token_id}
        batch = {}
        for name, ids in self._fields.items():
            padded = np.where(is_real, ids.take(places, mode="clip"), padding.get(name, 0))
            batch[name] = torch.from_numpy(padded).long()
        return batch


class Rows(NamedTuple):
    """A split, as the `chosen` rows among all those that were read from its files."""

    inputs: Features | Texts  # of all the rows that were read, as `targets` is
    targets: np.ndarray
    chosen: np.ndarray
    numbers: np.ndarray | None = None  # each row's index in the source, if the file is a copy of the split


class RowStream(IndexedStream):
    """Streams a split's rows in batches. Texts of a similar length are batched together, to save padding.

    A sample's index is its row among the split's files, counted from 0.
    """

    def __init__(self, rows: Rows, order: Order, size: int, shard: Shard) -> None:
        super().__init__()
        self._inputs, self._targets, _, self._numbers = rows
        self._order, self._size, self._shard = order, size, shard

    def length(self, pass_index: int) -> int:
        return self._order.batch_count(self._size)

    def plan(self, pass_index: int) -> Sequence[np.ndarray]:
        rows, seed = self._order.indices(pass_index), self._order.seed
        if isinstance(self._inputs, Texts):
            stretches = np.arange(len(rows)) // (self._size * _BATCHES_SORTED_TOGETHER)
            rows = rows[np.lexsort((self._inputs.lengths[rows], stretches))]
        batches = np.split(rows, range(self._size, len(rows), self._size))
        if seed is None or not isinstance(self._inputs, Texts):
            return batches
        return [batches[at] for at in generator(seed, "batches", pass_index).permutation(len(batches))]

    def make(self, entry: np.ndarray) -> Batch:
        rows, filler = share(entry, self._shard)
        inputs, targets = self._inputs[rows], torch.from_numpy(self._targets[rows])
        data = {**inputs, "target": targets} if isinstance(inputs, dict) else [inputs, targets]
        return Batch(data, (rows if self._numbers is None else self._numbers[rows]).tolist(), filler=filler)
