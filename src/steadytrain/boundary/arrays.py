"""Joins what evaluation steps return into one array per name, and writes those to a file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import torch

from steadytrain.errors import UsageError
from steadytrain.files.io import replacing

log = logging.getLogger(__name__)


def flatten(tree: Any) -> dict[str, np.ndarray]:
    """Returns nested dicts and lists as arrays named like "outer/inner/0". A scalar becomes an array of length 1."""
    flat: dict[str, np.ndarray] = {}
    for name, value in _leaves(tree, ()):
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = np.array(value, ndmin=1)
        if array.dtype == object:
            raise UsageError(f"Array '{name}' holds a {type(value).__name__}, not tensors, numbers or text.")
        _put(flat, name, array)
    return flat


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    # A list of plain values, such as texts, has one per sample; any other list is structure.
    if isinstance(tree, list | tuple) and not all(isinstance(item, str | int | float) for item in tree):
        tree = dict(enumerate(tree))
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, (*path, str(key)))
    elif tree is not None:
        yield "/".join(path), tree


def _put(arrays: dict[str, np.ndarray], name: str, array: np.ndarray) -> None:
    if name in arrays:
        raise UsageError(f"Two arrays have the name '{name}' once flattened. Rename one of them.")
    arrays[name] = array


def join(batches: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenates batches along axis 0. Ragged arrays are zero-padded, and `<name>/lengths` has each row's size."""
    joined: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch.get(name, np.empty(())) for batch in batches]
        if len({part.ndim for part in parts}) > 1:
            raise UsageError(f"Array '{name}' is missing from some batches, or its number of axes varies.")
        shapes = np.array([part.shape[1:] for part in parts], np.int64)
        if (shapes != shapes[0]).any():
            lengths = np.repeat(shapes, [len(part) for part in parts], axis=0)
            _put(joined, f"{name}/lengths", lengths[:, 0] if lengths.shape[1] == 1 else lengths)
            gaps = shapes.max(0) - shapes
            parts = [
                np.pad(part, [(0, 0), *((0, size) for size in gap)])
                for part, gap in zip(parts, gaps, strict=True)
            ]
        _put(joined, name, np.concatenate(parts))
    return joined


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the arrays to a compressed .npz file, and logs their names and shapes."""
    # As np.savez_compressed does, but that cannot take an array named "file".
    with replacing(path) as temporary, ZipFile(temporary, "w", ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    tree = "".join(f"\n  {name}: {array.dtype} {list(array.shape)}" for name, array in sorted(arrays.items()))
    log.info("Wrote %s%s", path, tree)
