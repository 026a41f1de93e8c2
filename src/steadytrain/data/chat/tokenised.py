"""A split's conversations as tokens on disk, and the stream of padded batches that is read from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from steadytrain.contracts import Batch, Shard
from steadytrain.data.chat.rows import TOKEN
from steadytrain.data.streams import IndexedStream, Order, share

# An entry's keys: of all its messages; of its first prompt, or its group; and of all its prompts.
WHOLE, GROUP, PROMPTS = range(3)


class Entry(NamedTuple):
    """One conversation of a split."""

    place: str  # its file and line
    rows: list[np.ndarray]
    keys: Sequence[int]


@dataclass
class Tokenised:
    """A split's conversations, by their index in its files. The tokens are mapped from disk."""

    tokens: np.ndarray  # of all rows, one after another
    row_starts: np.ndarray  # where each row begins among the tokens, and the last one ends
    first_rows: np.ndarray  # likewise, where each conversation begins among the rows
    places: np.ndarray
    keys: np.ndarray

    @staticmethod
    def write(entries: Iterable[Entry], folder: Path, split: str) -> None:
        """Writes SPLIT.bin and SPLIT.npz."""
        lengths, row_counts, places, keys = [0], [0], [], []
        with (folder / f"{split}.bin").open("wb") as file:
            for entry in entries:
                file.writelines(row.tobytes() for row in entry.rows)
                lengths += map(len, entry.rows)
                row_counts.append(len(entry.rows))
                places.append(entry.place.encode(errors="replace"))
                keys.append(entry.keys)
        np.savez_compressed(
            folder / f"{split}.npz",
            row_starts=np.cumsum(lengths),
            first_rows=np.cumsum(row_counts),
            places=np.array(places, bytes),
            keys=np.array(keys, np.uint64),
        )

    @classmethod
    def read(cls, folder: Path, split: str) -> "Tokenised":
        """Opens what `write` wrote."""
        with np.load(folder / f"{split}.npz") as saved:
            index = {field.name: saved[field.name] for field in fields(cls)[1:]}
        has_tokens = index["row_starts"][-1]  # An empty file cannot be mapped.
        return cls(
            np.memmap(folder / f"{split}.bin", TOKEN, "r") if has_tokens else np.empty(0, TOKEN), **index
        )

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Entry:
        bounds = self.row_starts[self.first_rows[index] : self.first_rows[index + 1] + 1]
        rows = [self.tokens[start:stop] for start, stop in pairwise(bounds)]
        return Entry(self.places[index].decode(), rows, self.keys[index])

    @property
    def lengths(self) -> np.ndarray:
        """Each conversation's tokens, which are 0 if it was left out."""
        return np.diff(self.row_starts[self.first_rows])

    def counted(self, indices: np.ndarray) -> int:
        """Returns how many tokens count in these conversations."""
        return sum(int(row["counts"].sum()) for at in indices for row in self[at].rows)

    def only(self, indices: np.ndarray) -> Iterable[Entry]:
        """Yields every entry, but only these with their rows. So each keeps its index."""
        kept = set(indices.tolist())
        return (self[at] if at in kept else Entry("", [], (0, 0, 0)) for at in range(len(self)))


class ChatStream(IndexedStream):
    """Batches of conversations, padded on the right, with labels as transformers takes them."""

    def __init__(self, source: Tokenised, order: Order, size: int, padding: int, shard: Shard) -> None:
        super().__init__()
        self._source, self._order, self._size, self._padding, self._shard = (
            source,
            order,
            size,
            padding,
            shard,
        )

    def length(self, pass_index: int) -> int:
        return self._order.batch_count(self._size)

    def plan(self, pass_index: int) -> Sequence[np.ndarray]:
        return np.split(self._order.indices(pass_index), range(self._size, len(self._order), self._size))

    def make(self, entry: np.ndarray) -> Batch:
        indices, filler = share(entry.tolist(), self._shard)
        conversations = [self._source[index] for index in indices]
        rows = [row for conversation in conversations for row in conversation.rows]
        # Lengths tell the padding, never its id, which may also be the token that ends an answer.
        lengths = np.array(list(map(len, rows)))
        is_real, tokens = np.arange(lengths.max()) < lengths[:, None], np.concatenate(rows)
        ids, labels = np.full(is_real.shape, self._padding), np.full(is_real.shape, -100)
        ids[is_real], labels[is_real] = tokens["id"], np.where(tokens["counts"], tokens["id"], -100)
        data = {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(is_real).long(),
            "labels": torch.from_numpy(labels),
            "row_counts": [len(conversation.rows) for conversation in conversations],
            "prompt_lengths": [  # before each conversation's last answer
                int(conversation.rows[-1]["opens_answer"].nonzero()[0][-1]) for conversation in conversations
            ],
            "places": [conversation.place for conversation in conversations],
        }
        return Batch(data, indices, filler=filler)
