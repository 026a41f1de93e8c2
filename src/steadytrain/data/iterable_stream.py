"""Batches from an `IterableDataset`. Every process reads all of it and keeps its share of each batch."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from steadytrain.boundary.packing import copied
from steadytrain.contracts import Batch, BatchStream, Shard, State
from steadytrain.data.streams import note_place, share
from steadytrain.errors import UsageError
from steadytrain.randomness import derive_seed, generators_preserved, seed_host
from steadytrain.state.attributes import Attributes

_END = object()


class IterableStream(BatchStream):
    """Reads one batch ahead, to know which is the last. A sample's index is its place in the pass."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        size: int,
        drop_last: bool,
        seed: int,
        shard: Shard,
        split: str = "train",
    ) -> None:
        self._dataset, self._collate, self._size = dataset, collate, size
        self._needed = size if drop_last else 1
        self._seed, self._shard, self._split = seed, shard, split
        self._first_state = self._dataset_state()
        self._position: State = {"pass": 0, "index": 0, "dataset": self._first_state}
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        # A dataset without a state_dict is read again from the start of its pass, with the attributes it had then.
        self._attributes = Attributes(
            {"data.": dataset} if self._first_state is None else {}, is_strict=False
        )
        self._at_start: State = {}

    def _dataset_state(self) -> State | None:
        return copy.deepcopy(self._dataset.state_dict()) if hasattr(self._dataset, "state_dict") else None

    def _read(self, index: int) -> list[Any]:
        assert self._iterator is not None
        samples = []
        for place in range(index * self._size, (index + 1) * self._size):
            seed_host(derive_seed(self._seed, self._position["pass"], place))
            try:
                sample = next(self._iterator, _END)
            except Exception as error:
                note_place(error, self._split, f"sample {place} of the pass")
                raise
            if sample is _END:
                break
            samples.append(sample)
        return samples

    def _open(self, state: State | None) -> None:
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._at_start = copied(self._attributes.state_dict())
        seed_host(derive_seed(self._seed, self._position["pass"]))
        self._iterator = iter(self._dataset)
        for index in range(self._position["index"] if state is None else 0):
            self._read(index)
        self._ahead = self._read(self._position["index"])

    def __next__(self) -> Batch:
        pass_index, index = self._position["pass"], self._position["index"]
        with generators_preserved():
            if self._iterator is None:
                self._open(self._position["dataset"])
                if not self._ahead and index == 0:  # it stays at its end until it is told otherwise
                    self._open(self._first_state)
            if len(self._ahead) < self._needed:
                raise UsageError(f"Too little data: the IterableDataset gave no batch in pass {pass_index}.")
            samples, state = self._ahead, self._dataset_state()
            self._ahead = self._read(index + 1)
            places, filler = share(range(len(samples)), self._shard)
            data = self._collate([samples[place] for place in places])
        last = len(self._ahead) < self._needed
        if last:
            self._position = {"pass": pass_index + 1, "index": 0, "dataset": self._dataset_state()}
            self._iterator = None
        else:
            self._position = {"pass": pass_index, "index": index + 1, "dataset": state}
        return Batch(data, [index * self._size + place for place in places], last=last, filler=filler)

    def state_dict(self) -> State:
        attributes = self._attributes.state_dict() if self._iterator is None else self._at_start
        return self._position | ({"attributes": attributes} if attributes else {})

    def position(self) -> State:
        return self.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._position, self._iterator = dict(state), None
        self._attributes.load_state_dict(self._position.pop("attributes", {}))

    def close(self) -> None:
        """Leaves the dataset where it was found, for another stream."""
        self._iterator = None
        if self._first_state is not None:
            self._dataset.load_state_dict(copy.deepcopy(self._first_state))
