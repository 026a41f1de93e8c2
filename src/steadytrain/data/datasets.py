"""Any `torch.utils.data.Dataset` as a source of batches."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from steadytrain.contracts import BatchStream, Data, Image, Shard
from steadytrain.contracts.settings import Count, Natural, import_function, is_number
from steadytrain.data.cut import Cut, Rows, Source, keys_for_copies
from steadytrain.data.earlier_run import CUT_SETTINGS
from steadytrain.data.iterable_stream import IterableStream
from steadytrain.data.labels import class_labels, sample_weights, values_by_sample
from steadytrain.data.map_stream import Fetcher, MapStream
from steadytrain.data.plain_samples import (
    chance_of_a_copy,
    is_plain_tensors,
    is_random,
    keys_of_a_few,
    keys_of_samples,
    plain_samples_of,
    spread,
)
from steadytrain.data.row_keys import content_key, keys_of, mixed, told_apart
from steadytrain.data.showing import shown
from steadytrain.data.splitting import Splitting, times_of_texts
from steadytrain.data.stream_habits import Habits, find_habits
from steadytrain.data.stream_reader import Keeper
from steadytrain.data.stream_shares import Batching
from steadytrain.data.streams import HELD_OUT_SEED, Order, further_splits, note_place
from steadytrain.data.tensor_stream import TensorStream
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import derive_seed
from steadytrain.state.snapshot import preserved

log = logging.getLogger(__name__)


def _as_tensors(dataset: Any) -> Any:
    """Makes an unformatted Hugging Face dataset give tensors. Torch would collate its lists number by number."""
    if type(dataset) is Subset and (inner := _as_tensors(dataset.dataset)) is not dataset.dataset:
        return Subset(inner, dataset.indices)
    if not hasattr(dataset, "with_format"):
        return dataset
    if vars(dataset).get("_formatting", ...) is None:  # a stream, which does not tell its format in public
        return dataset.with_format("torch")
    is_plain = getattr(dataset, "format", {}).get("type", ...) is None
    return dataset.with_format("torch", columns=dataset.format["columns"]) if is_plain else dataset


@dataclass(kw_only=True)
class Datasets(Splitting, Data):
    """Data made of a torch `Dataset` for each split. conf/data/dataset.yaml explains the settings."""

    train: Any = None
    valid: Any = None
    test: Any = None
    valid_sets: Mapping[str, Any] | None = None  # further validation sets, by name
    held_out: Any = None  # `train` without its augmentation; or "train", to hold out augmented rows
    batch_size: Count = 32
    eval_batch_size: Count | None = None
    shuffle: bool = True
    shuffle_buffer: Natural = 0
    drop_last: bool = False
    num_workers: Natural = 0
    collate: Any = None  # a function, or its dotted path

    domain = "samples"
    # These are set before `prepare`.
    target_key: str | None = field(default=None, init=False)  # the task's key for a dict sample's class
    processes: Processes = field(default_factory=Processes, init=False)

    def __post_init__(self) -> None:
        self._keepers: dict[int, Keeper] = {}  # by a stream's id
        self._habits: dict[tuple[str, int], Habits] = {}  # by split and number of processes

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        self.check_settings()
        if len(self._rows.get("train", range(self.batch_size))) < self.batch_size and self.drop_last:
            raise UsageError("Too little data: the samples that are not held out are too few for a batch.")

    def save(self, folder: Path) -> None:
        """Saves the cut. A run without one saves a few samples' keys, by which a later run recognises the dataset."""
        if self.is_new_run and not (self.is_cut or isinstance(self.train, IterableDataset)):
            with suppress(Exception):  # training reports a sample that cannot be read, in its turn
                self._record = Cut.of_a_few(keys_of_a_few(self.train, "train"))
        super().save(folder)

    def restore(self, folder: Path) -> None:
        """Only checks the settings. The cut waits until a stream needs it, since a tool may have no training set."""
        self.check_settings()

    def check_settings(self) -> None:
        """Checks the settings and datasets, and sets `splits`. It reads no sample, and may be called again."""
        if self.train is None:
            raise UsageError("data.train is missing: give a dataset, as in {_target_: my_project.Houses}.")
        if isinstance(self.collate, str):
            self.collate = import_function(self.collate, "data.collate")
        for split, dataset in self.every_dataset.items():
            self.replace(split, self.as_read(dataset))
            self._check(split.replace("valid_", "valid_sets.", 1), dataset)
        if self.held_out is not None and not self.is_cut:
            raise UsageError(
                "data.held_out is where held-out rows are read, so it needs data.valid_fraction or data.folds."
            )
        given_splits = [split for split in self.every_dataset if split != "held_out"]
        self.splits = list(dict.fromkeys(["train", *(["valid"] if self.is_cut else []), *given_splits]))

    def as_read(self, dataset: Any) -> Any:
        """Returns a dataset in the form in which it is read: without `collate`, a Hugging Face one gives tensors."""
        return dataset if self.collate else _as_tensors(dataset)

    def replace(self, split: str, dataset: Any) -> None:
        """Sets the dataset of a split, which may be a further validation set such as "valid_NAME"."""
        if split.startswith("valid_"):
            self.valid_sets = {**(self.valid_sets or {}), split.removeprefix("valid_"): dataset}
        else:
            setattr(self, split, dataset)

    @property
    def is_cut(self) -> bool:
        """Whether the validation set is a part of `train`."""
        return bool(self.valid is None and (self.valid_fraction or self.folds))

    @property
    def every_dataset(self) -> dict[str, Any]:
        """All the datasets that were given, by split, including "held_out" and the further validation sets."""
        usual = {"train": self.train, "valid": self.valid, "test": self.test}
        usual["held_out"] = (
            None if isinstance(self.held_out, str) and self.held_out == "train" else self.held_out
        )
        return {split: dataset for split, dataset in usual.items() if dataset is not None} | further_splits(
            self.valid_sets
        )

    def _check(self, split: str, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) and split != "held_out":
            return
        if isinstance(dataset, str | Mapping | IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise UsageError(f"data.{split} must be a Dataset, as in {{_target_: my_project.Houses}}.")
        if len(dataset) < (self.batch_size if split == "train" and self.drop_last else 1):
            raise UsageError(
                f"Too little data: data.{split} has {len(dataset)} samples, too few for a batch."
            )

    # The cut

    @cached_property
    def _labels(self) -> np.ndarray | None:
        with preserved({"data.train": self.train}):
            return class_labels(self.train, self.target_key)

    @property
    def _unaugmented(self) -> tuple[Any, str]:
        """The dataset from which held-out rows are read, and its name."""
        name = "held_out" if "held_out" in self.every_dataset else "train"
        return self.every_dataset[name], name

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """The indices in `train` of each split, if it is cut."""
        if not isinstance(self.train, IterableDataset):
            source = Source(len(self.train), lambda: self._labels, self._rows_to_cut, self._key_of_a_few)
            return self._cut(source, self.valid is not None)
        if given := [key for key in (*CUT_SETTINGS, "sampler") if getattr(self, key)]:
            raise UsageError(
                f"data.{given[0]} needs samples by index, which an IterableDataset does not give."
            )
        return {}

    def _key_of_a_few(self) -> int:
        return content_key(keys_of_a_few(*self._unaugmented))

    def _rows_to_cut(self) -> Rows:
        if self.is_new_run:
            self._check_held_out()
        groups = times = None
        if self.group:
            groups = mixed(keys_of(names := self._named_values("group")), keys_of(["group"]))
            if lacking := [at for at, name in enumerate(names) if name is None or name != name]:
                groups[lacking] = mixed(groups[lacking], np.array(lacking))  # each is a group of its own
        if self.time:
            moments = self._named_values("time")
            if all(is_number(moment) and moment == moment for moment in moments):
                times = np.unique(moments, return_inverse=True)[1].astype(np.float64)
            else:
                times = times_of_texts(list(map(str, moments)), "sample {}".format)
            named = keys_of(moments)
        if groups is not None or times is not None:  # these serve as keys, so no sample need be read
            return Rows(told_apart(named if groups is None else groups), self._labels, groups, times)
        (dataset, name), size = self._unaugmented, len(self.train)
        if size > 10_000 and not is_plain_tensors(dataset):
            log.info(
                "Data: reading every sample once, to cut by content. data.group=ATTRIBUTE, such as its file names, spares this."
            )
        keys = np.fromiter(keys_of_samples(dataset, range(size), name), np.uint64)
        samples = (sample for _, sample in plain_samples_of(dataset, spread(size, 2000), name))
        chance = chance_of_a_copy(samples, size) if len(np.unique(keys)) < size else 0.0
        return Rows(keys_for_copies(keys, chance, self._labels), self._labels)

    def _named_values(self, setting: str) -> list[Any]:
        with preserved({"data.train": self.train}):
            return values_by_sample(self.train, getattr(self, setting), f"data.{setting}")

    def _check_held_out(self) -> None:
        if self.held_out is None and is_random(self.train, "train"):
            raise UsageError(
                "data.train gives another sample each time that it is read, so the held-out rows would be scored with "
                "training's augmentation. Add one of these, or in `fit`, held_out=DATASET:\n"
                "  '+data.held_out={_target_: my_project.Houses, augment: false}'  # the same rows, without it\n"
                "  data.held_out=train  # if the noise is part of the task, as masking is"
            )
        dataset, name = self._unaugmented
        if name == "train":
            return
        with preserved({"data.held_out": dataset}):
            labels = class_labels(dataset, self.target_key) if len(dataset) == len(self.train) else None
        # A few may differ, where training adds noise to its labels.
        is_mixed_up = (
            labels is not None and self._labels is not None and (labels != self._labels).mean() > 0.3
        )
        if len(dataset) != len(self.train) or is_mixed_up:
            how = (
                "their classes differ"
                if is_mixed_up
                else f"it has {len(dataset):,} samples, not {len(self.train):,}"
            )
            raise UsageError(f"data.held_out must have the rows of data.train in the same order, but {how}.")

    # What the engine and the tools ask

    def facts(self) -> dict[str, Any]:
        """Returns `input_size` and `output_size`, as far as the first sample shows them if it is (tensor, target)."""
        if isinstance(self.train, IterableDataset):
            return {}
        try:
            with preserved({"data.train": self.train}):
                sample = self.train[0]
        except Exception as error:
            note_place(error, "train", "sample 0")
            raise
        if not (isinstance(sample, tuple | list) and len(sample) == 2 and hasattr(sample[0], "shape")):
            return {}
        facts: dict[str, Any] = {"input_size": torch.Size(sample[0].shape).numel()}
        if isinstance(sample[1], float) or hasattr(sample[1], "dtype"):
            target = torch.as_tensor(sample[1])
            if target.is_floating_point():
                facts["output_size"] = target.numel()
            elif hasattr(self.train, "tensors"):
                facts["output_size"] = int(self.train.tensors[1].max()) + 1
        return facts

    def datasets(self) -> dict[str, Any]:
        return {
            split: dataset
            for split, dataset in self.every_dataset.items()
            if not isinstance(dataset, IterableDataset)
        }

    def checksums(self) -> dict[str, str]:
        """Returns each dataset's `checksum` attribute, or else its length, which is then all that is compared."""
        found = {}
        for split, dataset in self.every_dataset.items():
            if hasattr(dataset, "checksum"):
                found[split] = str(dataset.checksum)
                continue
            with suppress(TypeError, NotImplementedError):  # a stream may have no length
                found[split] = f"{len(dataset)} samples"
        return found

    def plain_samples(self, split: str) -> Iterator[tuple[int, Any]] | None:
        dataset, rows = self._comparable(split), self._rows.get(split)
        if isinstance(dataset, IterableDataset):
            return None
        return plain_samples_of(dataset, range(len(dataset)) if rows is None else rows.tolist(), split)

    def show(self, split: str, samples: Sequence[int]) -> list[dict[str, str | Image]]:
        if isinstance(dataset := self._comparable(split), IterableDataset):
            return []
        return [shown(dataset[sample], self.target_key) for sample in samples]

    def draws_random_numbers(self, split: str) -> bool:
        """Returns whether a split's samples differ between readings. An iterable dataset counts as not random."""
        return not isinstance(dataset := self._comparable(split), IterableDataset) and is_random(
            dataset, split
        )

    def _comparable(self, split: str) -> Any:
        return self._unaugmented[0] if split in self._rows else self.every_dataset[split]

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        training = split == "train"
        is_held_out = split == "valid" and self.is_cut
        dataset = self._unaugmented[0] if is_held_out else self.every_dataset[split]
        size = self.batch_size if training else self.eval_batch_size or self.batch_size
        seed, drop_last = derive_seed(seed, split), training and self.drop_last
        if isinstance(dataset, IterableDataset):
            buffer = self.shuffle_buffer if training and self.shuffle else 0
            batching = Batching(
                split, seed, self.collate or default_collate, size, drop_last, buffer, self.num_workers
            )
            return self._iterable_stream(dataset, batching, shard)
        rows = self._rows.get(split) if training or is_held_out else None
        order = Order(len(dataset), rows, None if rows is None else HELD_OUT_SEED)
        if training:
            weights = sample_weights(dataset) if self.sampler else None
            order = self._training_order(
                len(dataset), rows, lambda: self._labels, weights, seed, self.shuffle
            )
        if is_plain_tensors(dataset) and not (self.collate or self.num_workers):
            return TensorStream(dataset.tensors, order, size, drop_last, shard)
        fetcher = Fetcher(
            dataset, self.collate, seed, shard, split, seeds_own_generators=bool(self.num_workers)
        )
        return MapStream(fetcher, order, size, drop_last, self.num_workers)

    def _iterable_stream(self, dataset: Any, batching: Batching, shard: Shard) -> BatchStream:
        # A start-up check may ask for another shard than this process's, and the others then take no part.
        processes = self.processes if shard == self.processes.shard else Processes()
        keeper = self._keepers[id(dataset)] = self._keepers.get(id(dataset)) or Keeper(dataset)
        if (key := (batching.split, processes.count)) not in self._habits:
            self._habits[key] = find_habits(
                keeper,
                batching.split,
                self.num_workers,
                processes,
                self.is_new_run,
                self.every_dataset.values(),
            )
        return IterableStream(keeper, self._habits[key], batching, shard, processes)
