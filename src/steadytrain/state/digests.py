"""Makes digests: short hashes of any value, which are the same in every process and take a bounded time to make."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from steadytrain.state.holders import ATOMS, CONTAINERS, attributes_of, bytes_of, is_table, parts_of
from steadytrain.state.snapshot import ignored_in, is_entered
from steadytrain.tensors import is_dense, local_part

_NUMBERS = ATOMS - {str}
_MOST_BYTES = 2**27
_BLOCKS, _BLOCK_VALUES = 32, 2**12  # of an array that is not read whole


class Digester:
    """Digests values when called. All calls share a budget of bytes and items, past which a value is only sampled."""

    def __init__(
        self, on_code: Callable[[Any], None] = lambda code: None, apart: Collection[int] = ()
    ) -> None:
        """`on_code` gets each function that is met, and each object's class. `apart` has the ids of what to skip."""
        self._on_code, self._apart = on_code, apart
        self.bytes_read, self._items = 0, 2**17  # bytes of arrays read so far; items left in the budget

    def __call__(self, value: Any) -> str:
        self._hash, self._above = hashlib.sha256(), set[int]()
        self._add(value)
        return self._hash.hexdigest()[:12]

    def _write(self, *parts: Any) -> None:
        self._hash.update(repr(parts).encode(errors="backslashreplace"))

    def _add(self, value: Any) -> None:
        if isinstance(value, str | PurePath):  # data may move, as to each job's scratch disk
            self._write(os.path.basename(value) if os.path.isabs(value) else str(value))
        elif type(value) in ATOMS or isinstance(value, Enum | np.generic | range):
            self._write(value)
        elif id(value) in self._apart:
            self._write(type(value).__name__)
        elif is_dense(value) or isinstance(value, np.ndarray):
            self._add_array(local_part(value.detach()) if isinstance(value, Tensor) else value)
        elif id(value) not in self._above and len(self._above) < 16 and self._items > -(2**16):
            self._above.add(id(value))
            self._add_compound(value)
            self._above.remove(id(value))

    def _add_compound(self, value: Any) -> None:
        self._items -= 1
        if isinstance(value, CONTAINERS):
            self._write(len(value))
            self._add_items(value)
        elif isinstance(value, type | FunctionType | BuiltinFunctionType):
            self._write(value.__qualname__)
            self._on_code(value)
        elif isinstance(value, MethodType):
            self._add((value.__func__, value.__self__))
        elif isinstance(value, partial):
            self._add((value.func, value.args, value.keywords))
        elif is_entered(value):
            self._add(type(value))
            self._add(settings_and_parts_of(value))
        elif is_table(value):
            self._add(value[:: int(np.prod(value.shape)) // 2**20 + 1].to_numpy())
        else:
            self._add(np.asarray(value) if hasattr(type(value), "__array_interface__") else type(value))

    def _add_items(self, container: Any) -> None:
        if isinstance(container, set | frozenset):  # whose order differs between processes
            container = sorted(repr(item) for item in container if type(item) in ATOMS)
        elif isinstance(container, dict):
            self._add_items(container.keys())
            container = container.values()
        if len(container) <= 2**20 and _NUMBERS.issuperset(map(type, container)):
            self._write(list(container))
            return
        step = len(container) // max(64, self._items // 4) + 1
        self._items -= len(container) // step
        for item in islice(container, 0, None, step):
            self._add(item)

    def _add_array(self, array: Any) -> None:
        self._write(tuple(array.shape), str(array.dtype))
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            self._add_items(array.ravel().tolist())
        elif array.nbytes <= max(2**20, (_MOST_BYTES - self.bytes_read) // 2):
            self.bytes_read += array.nbytes
            self._hash.update(bytes_of(array).data)
        else:
            for block in _blocks_of(array):
                self._hash.update(bytes_of(block).data)


def _blocks_of(array: Any) -> Iterable[Any]:
    """Samples an array in contiguous blocks, since one that is mapped from a file is slow to read at many places."""
    flat = array.reshape(-1) if isinstance(array, Tensor) else array.flat
    return (flat[start : start + _BLOCK_VALUES] for start in range(0, len(flat), len(flat) // _BLOCKS + 1))


def settings_of(owner: Any) -> dict[str, Any]:
    """Returns an object's attributes, without torch's own and those that its class lists as `untracked`."""
    ignored = ignored_in(owner)
    return {name: value for name, value in sorted(attributes_of(owner).items()) if name not in ignored}


def settings_and_parts_of(owner: Any) -> dict[str, Any]:
    """Returns an object's `settings_of`, and for a module also its own parameters, buffers and layers."""
    return settings_of(owner) | (parts_of(owner) if isinstance(owner, nn.Module) else {})


def digest(value: Any) -> str:
    """Returns a value's digest, made with a budget of its own."""
    return Digester()(value)
