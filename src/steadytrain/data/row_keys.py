"""Keys for rows: 64-bit numbers that follow from a row's content, and so are the same wherever the row stands."""

import hashlib
import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from steadytrain.state.digests import digest


def key_of_bytes(content: Any) -> int:
    """Returns the first 64 bits of the content's SHA-256. Saved cuts hold such keys, so this must not change."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def content_key(value: Any) -> int:
    """Returns the key of any sample. Tensors and arrays count by their values."""
    pickler = _ByContent(file := io.BytesIO(), protocol=4)
    pickler.fast = True  # or equal samples would differ by which of their parts are one object
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return key_of_bytes(digest(value).encode())
    return key_of_bytes(file.getbuffer())


class _ByContent(pickle.Pickler):
    """Pickles tensors and arrays by their values. Plain pickling would include all the storage that they view."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.detach().to_dense().cpu()
            value = (value.double() if value.is_floating_point() else value).numpy()
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return value.item() if not value.shape else (value.shape, value.tobytes())
        return None


def keys_of(values: Iterable[Any]) -> np.ndarray:
    """Returns a key for each name or number."""
    return np.fromiter(
        (key_of_bytes(str(value).encode(errors="backslashreplace")) for value in values), np.uint64
    )


def mixed(keys: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    """Returns new, evenly spread keys that depend on both `keys` and `other`, such as a seed."""
    return _scrambled(keys ^ _scrambled(np.atleast_1d(other).astype(np.uint64) + np.uint64(1)))


def _scrambled(keys: np.ndarray) -> np.ndarray:
    """Applies the finaliser of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def told_apart(keys: np.ndarray) -> np.ndarray:
    """Returns the keys made distinct: the first copy of each stays, and later copies get keys of their own."""
    order = np.argsort(keys, kind="stable")
    earlier_copies = np.empty(len(keys), np.int64)
    earlier_copies[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.where(earlier_copies > 0, mixed(keys, earlier_copies), keys)


def chance_of_a_copy(columns: Iterable[np.ndarray], among: int) -> float:
    """Returns how likely a new row is to equal one of `among` rows, merely because each column has few values."""
    agreement = 1.0
    for column in columns:
        counts = np.unique(column, return_counts=True)[1]
        if len(counts) > max(2, len(column) / 10):
            return 0.0
        agreement *= float(((counts / len(column)) ** 2).sum())
    return float(-np.expm1(-among * agreement))
