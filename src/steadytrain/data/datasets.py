"""Any `torch.utils.data.Dataset` as a source of batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from steadytrain.contracts import BatchStream, Data, Shard
from steadytrain.data.iterable_stream import IterableStream
from steadytrain.data.labels import class_labels, sample_weights
from steadytrain.data.map_stream import Fetcher, MapStream
from steadytrain.data.plain_samples import is_random, plain_samples_of
from steadytrain.data.splitting import Splitting
from steadytrain.data.streams import HELD_OUT_SEED, Order, further_splits, note_place
from steadytrain.data.tensor_stream import TensorStream
from steadytrain.errors import UsageError
from steadytrain.randomness import derive_seed
from steadytrain.state.snapshot import preserved
from steadytrain.values import Count, Natural, import_function


def _as_tensors(dataset: Any) -> Any:
    """A Hugging Face `Dataset` without a format gives lists, of which torch would make a column for each number."""
    if type(dataset) is Subset and (inner := _as_tensors(dataset.dataset)) is not dataset.dataset:
        return Subset(inner, dataset.indices)
    is_plain = hasattr(dataset, "with_format") and getattr(dataset, "format", {}).get("type", ...) is None
    return dataset.with_format("torch", columns=dataset.format["columns"]) if is_plain else dataset


@dataclass(kw_only=True)
class Datasets(Splitting, Data):
    """A torch `Dataset` for each split. conf/data/dataset.yaml has the settings."""

    train: Any = None
    valid: Any = None
    test: Any = None
    valid_sets: Mapping[str, Any] | None = None  # further ones, by name
    batch_size: Count = 32
    eval_batch_size: Count | None = None
    shuffle: bool = True
    drop_last: bool = False
    num_workers: Natural = 0
    collate: Any = None  # a function, or its dotted path

    domain = "samples"
    target_key: str | None = field(default=None, init=False)  # the task's, which tells a dict's class

    @cached_property
    def _labels(self) -> np.ndarray | None:
        with preserved({"data.train": self.train}):
            return class_labels(self.train, self.target_key)

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """Those of `train`, by split, if it is cut."""
        if not isinstance(self.train, IterableDataset):
            return self._cut(len(self.train), lambda: self._labels, self.valid is not None)
        if given := [one.name for one in fields(Splitting) if getattr(self, one.name)]:
            raise UsageError(
                f"data.{given[0]} needs samples by index, which an IterableDataset does not give."
            )
        return {}

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        if self.train is None:
            raise UsageError("data.train is missing: give a dataset, as in {_target_: my_project.Houses}.")
        if isinstance(self.collate, str):
            self.collate = import_function(self.collate, "data.collate")
        if self.collate is None:
            self.train, self.valid, self.test = map(_as_tensors, (self.train, self.valid, self.test))
            self.valid_sets = {name: _as_tensors(one) for name, one in (self.valid_sets or {}).items()}
        for split, dataset in self.every_dataset.items():
            self._check(split.replace("valid_", "valid_sets.", 1), dataset)
        if self.drop_last and len(self._rows.get("train", range(self.batch_size))) < self.batch_size:
            raise UsageError("Too little data: the samples that are not held out are too few for a batch.")
        self.splits = list({**self._rows, **self.every_dataset})

    @property
    def every_dataset(self) -> dict[str, Any]:
        usual = {"train": self.train, "valid": self.valid, "test": self.test}
        return {split: one for split, one in usual.items() if one is not None} | further_splits(
            self.valid_sets
        )

    def _check(self, split: str, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset):
            if self.num_workers:
                raise UsageError(
                    f"data.{split} is an IterableDataset, whose position workers would hide: set data.num_workers=0."
                )
        elif isinstance(dataset, str | Mapping) or not hasattr(dataset, "__getitem__"):
            raise UsageError(f"data.{split} must be a Dataset, as in {{_target_: my_project.Houses}}.")
        elif len(dataset) < (self.batch_size if split == "train" and self.drop_last else 1):
            raise UsageError(
                f"Too little data: data.{split} has {len(dataset)} samples, too few for a batch."
            )

    def facts(self) -> dict[str, Any]:
        """The sizes of a flat input and of the output, where (tensor, target) samples show them."""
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
            split: one for split, one in self.every_dataset.items() if not isinstance(one, IterableDataset)
        }

    def checksums(self) -> dict[str, str]:
        """A dataset's `checksum` attribute if it has one; otherwise only its length is known."""
        return {
            split: str(dataset.checksum) if hasattr(dataset, "checksum") else f"{len(dataset)} samples"
            for split, dataset in self.every_dataset.items()
            if hasattr(dataset, "checksum") or hasattr(dataset, "__len__")
        }

    def plain_samples(self, split: str) -> Iterator[tuple[int, Any]] | None:
        dataset, rows = self._dataset_of(split), self._rows.get(split)
        if isinstance(dataset, IterableDataset):
            return None
        indices = range(len(dataset)) if rows is None else rows.tolist()
        return plain_samples_of(dataset, indices, derive_seed(0, split))

    def draws_random_numbers(self, split: str) -> bool:
        """Of an iterable dataset that cannot be told."""
        return not isinstance(dataset := self._dataset_of(split), IterableDataset) and is_random(dataset)

    def _dataset_of(self, split: str) -> Any:
        return self.every_dataset["train" if split in self._rows else split]

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        dataset, training = self._dataset_of(split), split == "train"
        size = self.batch_size if training else self.eval_batch_size or self.batch_size
        seed, drop_last = derive_seed(seed, split), training and self.drop_last
        if isinstance(dataset, IterableDataset):
            return IterableStream(
                dataset, self.collate or default_collate, size, drop_last, seed, shard, split
            )
        rows = self._rows.get(split)
        order = Order(len(dataset), rows, None if rows is None else HELD_OUT_SEED)
        if training:
            weights = sample_weights(dataset) if self.sampler else None
            order = self._training_order(
                len(dataset), rows, lambda: self._labels, weights, seed, self.shuffle
            )
        if getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__ and not (
            self.collate or self.num_workers
        ):
            return TensorStream(dataset.tensors, order, size, drop_last, shard)
        fetcher = Fetcher(
            dataset, self.collate, seed, shard, split, seeds_own_generators=bool(self.num_workers)
        )
        return MapStream(fetcher, order, size, drop_last, self.num_workers)
