"""Reads a user's dataset in order to compare its samples, whatever random numbers it draws, and leaves it as it was."""

import math
import time
from collections import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import TensorDataset

from steadytrain.data import row_keys
from steadytrain.data.row_keys import content_key, key_of_bytes
from steadytrain.data.streams import note_place
from steadytrain.hardware.randomness import derive_seed, generators_preserved, seed_host
from steadytrain.state.holders import Generator, bytes_of
from steadytrain.state.snapshot import preserved
from steadytrain.tensors import is_dense

_TRIED, _SEEDS = 16, 5  # how many samples, and how many seeds, show whether a dataset is random
_FEW_NUMBERS = 32  # a sample with more does not repeat by chance
_BYTES_AT_ONCE = 2**24


def is_plain_tensors(dataset: Any) -> bool:
    """Returns whether a dataset reads samples as `TensorDataset` does, so that its `tensors` can be used directly."""
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__


def spread(size: int, count: int) -> range:
    """Returns up to `count` evenly spaced indices into a dataset of `size` samples."""
    return range(0, size, -(-size // count))


def plain_samples_of(
    dataset: Any, indices: Sequence[int], split: str
) -> abc.Generator[tuple[int, Any], None, None]:
    """Yields each index with its sample. All get the same seed, so that equal samples are augmented alike.

    A dataset that generates its samples from random numbers would then repeat itself, so it gets a seed for each
    index.
    """
    draws, first = is_random(dataset, split), indices[:_TRIED]
    with _borrowed(dataset) as generators:
        is_made_up = draws and len(
            {content_key(inputs_of(_read(dataset, index, split, 0, generators))) for index in first}
        ) < len(first)
        for index in indices:
            seed = None if not draws else derive_seed(split, index) if is_made_up else 0
            yield index, _read(dataset, index, split, seed, generators)


def is_random(dataset: Any, split: str) -> bool:
    """Returns whether a dataset's samples depend on the seed.

    Several samples and seeds are tried, since an augmentation may often leave a sample as it is.
    """
    if is_plain_tensors(dataset):
        return False
    indices = spread(len(dataset), _TRIED)
    with _borrowed(dataset) as generators:
        readings = (
            [
                content_key(_read(dataset, index, split, derive_seed(seed, index), generators))
                for index in indices
            ]
            for seed in range(_SEEDS)
        )
        first = next(readings)
        return any(reading != first for reading in readings)


def keys_of_a_few(dataset: Any, split: str) -> list[int]:
    """Returns the keys of up to eight evenly spaced samples, by which a dataset can be recognised cheaply."""
    with _borrowed(dataset) as generators:
        return [
            key_of_inputs(_read(dataset, index, split, 0, generators)) for index in spread(len(dataset), 8)
        ]


def seconds_to_read(dataset: Any, split: str) -> float:
    """Returns the time to read a sample and compute its key, as the best of a few tries."""
    times = []
    with _borrowed(dataset):
        for index in spread(len(dataset), 3):
            started = time.perf_counter()
            key_of_inputs(_read(dataset, index, split, None, []))
            times.append(time.perf_counter() - started)
    return min(times)


@contextmanager
def _borrowed(dataset: Any) -> Iterator[list[Generator]]:
    """Yields the dataset's own random generators, and afterwards restores the dataset and the global generators."""
    with generators_preserved(), preserved({"data.": dataset}) as found:
        yield found.generators()


def _read(dataset: Any, index: int, split: str, seed: int | None, generators: list[Generator]) -> Any:
    if seed is not None:
        seed_host(seed)
        for at, generator in enumerate(generators):
            generator.seed(derive_seed(seed, at))
    try:
        return dataset[index]
    except Exception as error:
        note_place(error, split, f"sample {index}")
        raise


def inputs_of(sample: Any) -> list[Any]:
    """Returns the fields of a sample in which its copies agree.

    A single number beside an array or a text is left out, since it may be a label or an index.
    """
    if isinstance(sample, Mapping):
        fields = [sample[name] for name in sorted(sample, key=str)]
    else:
        fields = list(sample) if isinstance(sample, tuple | list) else [sample]
    larger = [field for field in fields if not _is_one_number(field)]
    is_table_row = len(fields) - len(larger) > 2 and all(isinstance(field, str) for field in larger)
    if larger and not is_table_row:
        return larger
    return fields[:-1] if isinstance(sample, tuple | list) and len(fields) > 1 else fields


def _is_one_number(field: Any) -> bool:
    return isinstance(field, int | float | np.number) or getattr(field, "shape", None) in ((), (1,))


def _is_array(field: Any) -> bool:
    return is_dense(field) or (isinstance(field, np.ndarray) and field.dtype.kind in "biufc")


def key_of_inputs(sample: Any) -> int:
    """Returns the key of a sample's `inputs_of`, which is the same for its copies."""
    parts = (
        bytes_of(field).tobytes() if _is_array(field) else content_key(field).to_bytes(8)
        for field in inputs_of(sample)
    )
    return key_of_bytes(b"".join(parts))


def numbers_in(sample: Any, limit: int) -> np.ndarray:
    """Returns up to `limit` evenly spaced numbers from the largest array among a sample's inputs, as float32."""
    largest = max(filter(_is_array, inputs_of(sample)), key=lambda field: field.nbytes, default=np.zeros(0))
    values = largest.reshape(-1)[:: math.prod(largest.shape) // limit + 1]
    return (
        values.real.float().numpy(force=True)
        if isinstance(values, Tensor)
        else values.real.astype(np.float32)
    )


def keys_of_samples(dataset: Any, indices: Sequence[int], split: str) -> Iterator[int]:
    """Yields `key_of_inputs` for each index. Plain tensors are hashed in bulk, which must give the same keys."""
    if not (is_plain_tensors(dataset) and all(map(is_dense, dataset.tensors))):
        yield from (key_of_inputs(sample) for _, sample in plain_samples_of(dataset, indices, split))
        return
    first = dataset[0]
    used = set(map(id, inputs_of(first)))
    tensors = [tensor for tensor, field in zip(dataset.tensors, first, strict=True) if id(field) in used]
    step = _BYTES_AT_ONCE // (1 + sum(tensor[0].nbytes for tensor in tensors)) + 1
    for start in range(0, len(indices), step):
        block = np.array(indices[start : start + step])
        yield from map(
            key_of_bytes, np.hstack([bytes_of(tensor[block]).reshape(len(block), -1) for tensor in tensors])
        )


def chance_of_a_copy(samples: Iterable[Any], among: int) -> float:
    """Returns `row_keys.chance_of_a_copy` for samples, with each number of their inputs as a column."""
    rows = []
    for sample in samples:
        row: list[Any] = []
        for field in inputs_of(sample):
            if _is_array(field) and np.prod(field.shape) > _FEW_NUMBERS:
                return 0.0
            values = field.reshape(-1).tolist() if isinstance(field, Tensor | np.ndarray) else field
            row += values if isinstance(values, list | tuple) else [values]
        if len(row) > _FEW_NUMBERS:
            return 0.0
        rows.append([*map(content_key, row), *[0] * (_FEW_NUMBERS - len(row))])
    return row_keys.chance_of_a_copy(np.array(rows, np.uint64).T, among)
