"""Makes batches from one part of a stream, in the training process or in a worker."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from steadytrain.contracts import Batch, Shard, State
from steadytrain.data.map_stream import start_worker
from steadytrain.data.row_keys import content_key
from steadytrain.data.stream_reader import Keeper, Part, Reader
from steadytrain.data.streams import note_place, share
from steadytrain.hardware.randomness import derive_seed, seed_host
from steadytrain.hardware.torch_private import acting_as_worker
from steadytrain.state.snapshot import Snapshot


@dataclass(frozen=True)
class Batching:
    """The settings for one split's batches."""

    split: str
    seed: int
    collate: Callable[[list[Any]], Any]
    size: int  # over all processes
    drop_last: bool
    shuffle_buffer: int
    workers: int


@dataclass
class Piece:
    """A batch as it comes from one part of the stream."""

    batch: Batch
    part: int
    taken: int  # how many of that part's rows are used, including this batch's
    mark: State


@dataclass
class Share:
    """The batches of one part of a stream, after its first `taken` rows. It runs in a worker or the trainer."""

    reader: Reader
    part: Part
    taken: int
    mark: State | None
    batching: Batching
    size: int  # the rows that are read for a batch
    shard: Shard  # which share of those rows this process keeps
    numbering: Shard  # turns a row's place into an index that no other reader's row has

    def __iter__(self) -> Iterator[Piece]:
        rows, taken = self.reader.rows_after(self.taken, self.mark), self.taken
        while len(chunk := list(islice(rows, self.size))) >= (self.size if self.batching.drop_last else 1):
            taken += len(chunk)
            own, filler = share(chunk, self.shard)
            indices = [row.place * self.numbering.processes + self.numbering.rank for row in own]
            reader = self.reader
            seed_host(derive_seed(reader.seed, reader.pass_index, "collate", taken, *reader.salt))
            try:
                data = self.batching.collate([row.sample for row in own])
            except Exception as error:
                note_place(error, reader.split, f"collating samples {indices}")
                raise
            batch = Batch(data, indices, filler=filler, short=len(chunk) < self.size)
            yield Piece(batch, self.part.number, taken, chunk[-1].mark)


class _InWorkers(IterableDataset[Any]):
    """Gives each of a loader's workers one share."""

    def __init__(self, shares: list[Share], tells_of_workers: bool) -> None:
        self._shares, self._tells_of_workers = shares, tells_of_workers

    def __iter__(self) -> Iterator[Any]:
        """Yields this worker's pieces. A worker that reads the whole stream ends with the state that it left."""
        own = self._shares[get_worker_info().id]  # type: ignore[union-attr]
        reader = own.reader
        keeper = Keeper(reader.dataset) if own.part.of == 1 else None
        if not keeper and reader.pass_index:  # or each pass would draw what the first drew
            for generator in Snapshot({"data.": reader.dataset}).generators():
                generator.seed(derive_seed(content_key(generator.get(None)), reader.pass_index))
        part = own.part if self._tells_of_workers else None
        with acting_as_worker(reader.dataset, part, derive_seed(reader.seed, reader.pass_index)):
            yield from own
        if keeper:
            yield keeper.capture()


def _as_it_is(item: Any) -> Any:
    return item


def in_workers(shares: list[Share], tells_of_workers: bool) -> Iterator[Piece | State]:
    """Starts a worker for each share, and returns their pieces in turn. A lone part ends with the stream's state."""
    loader = DataLoader(
        _InWorkers(shares, tells_of_workers),
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=len(shares),
        worker_init_fn=partial(start_worker, os.getpid()),
        generator=torch.Generator(),  # or making the iterator would draw from the training RNG
    )
    return iter(loader)
