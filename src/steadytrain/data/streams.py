"""Streams whose batches follow from (seed, pass, index), so that resuming is a seek."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadytrain.contracts import Batch, BatchStream, Shard, State
from steadytrain.contracts.settings import check_name
from steadytrain.hardware.randomness import derive_seed

# Held-out samples get a fixed shuffle: files are often sorted by class, and a validation may read only the first.
HELD_OUT_SEED = 0


def share(items: Any, shard: Shard) -> tuple[Any, bool]:
    """Returns this process's slice of a global batch, and whether it is a filler because the slice would be empty."""
    if shard.processes == 1:
        return items, False
    start, stop = (-(-len(items) * rank // shard.processes) for rank in (shard.rank, shard.rank + 1))
    return (items[start:stop], False) if start < stop else (items[:1], True)


def note_place(error: Exception, split: str, place: str) -> None:
    """Adds the split and the sample to an error as a note, so that callers can still catch it by its class."""
    error.add_note(f"in data.{split.replace('valid_', 'valid_sets.', 1)}, at {place}")


def further_splits(valid_sets: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the entries of `data.valid_sets` that are set, each under its split's name, "valid_NAME"."""
    for name in valid_sets or ():
        check_name("data.valid_sets", name)
    return {f"valid_{name}": source for name, source in (valid_sets or {}).items() if source is not None}


def time_limit(seconds: float) -> Callable[[], bool]:
    """Returns a function that says whether this thread has CPU time left of `seconds`.

    The wall clock's limit is ten times as long, so that a busy machine does not cut work short.
    """
    worked, began = time.thread_time(), time.monotonic()
    return lambda: time.thread_time() - worked < seconds and time.monotonic() - began < 10 * seconds


def generator(*address: int | str) -> np.random.Generator:
    """Returns a NumPy generator whose seed follows from the arguments alone, such as (seed, "order", pass)."""
    return np.random.default_rng(derive_seed(*address))


@dataclass(frozen=True)
class Order:
    """Which of a source's samples a pass reads, and in what order."""

    size: int  # of the source
    rows: np.ndarray | None = None  # default: all
    seed: int | None = None  # None keeps their order
    weights: np.ndarray | None = None  # one for each of `rows`, which are then drawn with replacement

    def __len__(self) -> int:
        return self.size if self.rows is None else len(self.rows)

    def batch_count(self, batch_size: int, drop_last: bool = False) -> int:
        """Returns the number of batches in a pass."""
        return len(self) // batch_size if drop_last else -(-len(self) // batch_size)

    def draws(self, pass_index: int) -> np.ndarray:
        """Returns a pass's draws: each an index, plus a multiple of `size` that tells a sample's repeats apart."""
        rows = np.arange(self.size) if self.rows is None else self.rows
        if self.seed is None:
            return rows
        random = generator(self.seed, "order", pass_index)
        if self.weights is None:
            return rows[random.permutation(len(rows))]
        drawn = random.choice(rows, len(rows), p=self.weights / self.weights.sum())
        return drawn + self.size * np.arange(len(rows))

    def indices(self, pass_index: int) -> np.ndarray:
        """Returns the indices of the samples that a pass reads, in order."""
        return self.draws(pass_index) % self.size


class IndexedStream(BatchStream):
    """A stream whose state is only a pass and a batch's index. Subclasses implement `plan` and `make`."""

    def __init__(self) -> None:
        self._pass = self._index = 0
        self._planned: tuple[int, Sequence[Any]] = (-1, ())

    @abstractmethod
    def plan(self, pass_index: int) -> Sequence[Any]:
        """Returns one entry for each batch of a pass. The same pass must always give the same entries."""

    @abstractmethod
    def make(self, entry: Any) -> Batch:
        """Returns this process's part of the batch that an entry of `plan` describes."""

    def length(self, pass_index: int) -> int:
        return len(self.plan(pass_index))

    def __next__(self) -> Batch:
        if self._planned[0] != self._pass:
            self._planned = (self._pass, self.plan(self._pass))
        entries = self._planned[1]
        batch = self.make(entries[self._index])
        self._index += 1
        if self._index == len(entries):
            batch.last = True
            self._pass, self._index = self._pass + 1, 0
        return batch

    def state_dict(self) -> State:
        return {"pass": self._pass, "index": self._index}

    def position(self) -> State:
        return self.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._pass, self._index = state["pass"], state["index"]
