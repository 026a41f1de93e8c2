"""Batches from a map-style dataset. Each sample's randomness follows from (seed, pass, index)."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from steadytrain.contracts import Batch, Shard, State
from steadytrain.data.sample_seeds import SampleSeeds, Seed
from steadytrain.data.streams import IndexedStream, Order, note_place, share
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import end_with
from steadytrain.hardware.randomness import derive_seed
from steadytrain.hardware.torch_private import stop_workers
from steadytrain.state.holders import Object
from steadytrain.state.snapshot import Snapshot

Entry = tuple[int, list[int]]  # the pass, and a global batch's draws, as `Order` gives them


@dataclass
class Fetcher(Dataset[Batch]):
    """Makes this process's part of a batch from indices, here or in a loader's worker."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    seed: int
    shard: Shard
    split: str = "train"
    # Workers would each have a copy of a dataset's own generator, which no checkpoint could follow.
    seeds_own_generators: bool = False

    def __post_init__(self) -> None:
        self._seeds = SampleSeeds()
        self._size = len(self.dataset)  # the stream refuses a change to it
        self._generators = Snapshot({"data.": self.dataset}).generators() if self.seeds_own_generators else []

    def __getitem__(self, entry: Entry) -> Batch:
        pass_index, everyone = entry
        draws, filler = share(everyone, self.shard)
        indices = [draw % self._size for draw in draws]
        return Batch(
            self._seeds.read(partial(self._read, pass_index, draws, indices)), indices, filler=filler
        )

    def _read(self, pass_index: int, draws: list[int], indices: list[int], seed: Seed | None) -> Any:
        dataset, generators, samples = self.dataset, self._generators, []
        try:
            for draw, index in zip(draws, indices, strict=True):
                if seed:
                    seed(derive_seed(self.seed, pass_index, draw))
                if generators:  # even an empty loop shows in a small model's step
                    for at, generator in enumerate(generators):
                        generator.seed(derive_seed(self.seed, pass_index, draw, at))
                samples.append(dataset[index])
            return (self.collate or default_collate)(samples)
        except Exception as error:
            unread = indices[len(samples) :]
            note_place(error, self.split, f"sample {unread[0]}" if unread else f"collating samples {indices}")
            raise


class _Cuts(Sequence[Entry]):
    """A pass's batches, sliced from its order only when they are asked for."""

    def __init__(self, pass_index: int, order: np.ndarray, size: int, length: int) -> None:
        self._pass, self._order, self._size, self._length = pass_index, order, size, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._pass, self._order[index * self._size : (index + 1) * self._size].tolist()


class MapStream(IndexedStream):
    """Batches of any map-style dataset, read in this process or by a `DataLoader`'s workers."""

    def __init__(self, fetcher: Fetcher, order: Order, size: int, drop_last: bool, workers: int) -> None:
        super().__init__()
        self._fetcher, self._size, self._order, self._workers = fetcher, size, order, workers
        self._length = order.batch_count(size, drop_last)
        self._loaded: Any = None

    def length(self, pass_index: int) -> int:
        return self._length

    def plan(self, pass_index: int) -> Sequence[Entry]:
        return _Cuts(pass_index, self._order.draws(pass_index), self._size, self._length)

    def make(self, entry: Entry) -> Batch:
        if (size := len(self._fetcher.dataset)) != self._order.size:
            raise UsageError(
                f"The length of the {self._fetcher.split} dataset has changed from {self._order.size} to {size}, but "
                "the order and the schedule are planned at the start. Keep its length, and let __getitem__ choose among "
                "the rows in use, as with `index % self.in_use`. Or make it an IterableDataset."
            )
        if not self._workers:
            return self._fetcher[entry]
        if self._loaded is not None and self._has_dataset_changed():
            self.close()
        if self._loaded is None:
            self._given = Snapshot({"data.": self._fetcher.dataset})
            # Workers run ahead through the same entries; only the consumed position is state.
            loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._entries_from(self._pass, self._index),
                num_workers=self._workers,
                worker_init_fn=partial(start_worker, os.getpid()),
                generator=torch.Generator(),  # or making the iterator would draw from the training RNG
            )
            self._loaded = iter(loader)
        return next(self._loaded)

    def _has_dataset_changed(self) -> bool:
        """Returns whether a policy has changed the dataset since the workers copied it.

        Objects' attributes are compared at every batch, and the contents of containers only once a pass.
        """
        holders = self._given.holders.values()
        return any(holder.changed() for holder in holders if self._index == 0 or isinstance(holder, Object))

    def _entries_from(self, first_pass: int, first_index: int) -> Iterator[Entry]:
        for pass_index in count(first_pass):
            entries = self.plan(pass_index)
            for index in range(first_index if pass_index == first_pass else 0, self._length):
                yield entries[index]

    def load_state_dict(self, state: State) -> None:
        self.close()
        super().load_state_dict(state)

    def close(self) -> None:
        if self._loaded is not None:
            stop_workers(self._loaded)
            self._loaded = None


def start_worker(trainer_pid: int, worker: int) -> None:
    """Sets up a loader's worker to end with the trainer, and to ignore the signals that the trainer handles."""
    end_with(trainer_pid)  # torch's own watch would leave it waiting to hand over a batch
    # Terminals and schedulers signal the whole process group, and the step in hand needs its batch.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
