"""Reads the NumPy values, deques and paths that older runs pickled as they were.

Their own constructors would let a stranger's file forge pointers, so each has a stand-in that gives its packed form.
"""

import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from steadytrain.boundary.packing import MARK, pack


class _Dtype:
    """Takes what `numpy.dtype` pickles."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.code[0] not in "biufcSU":
            raise pickle.UnpicklingError(f"an array of {self.code} is not allowed")
        self.code = state[1] + self.code  # the byte order


class _Array(list[Any]):
    """Takes what `numpy.ndarray` pickles."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, by_column, data = state
        self[:] = pack(np.frombuffer(data, dtype.code).reshape(shape, order="F" if by_column else "C"), "")


_BY_NAME: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "builtins.bytes": lambda: b"",
    "builtins.frozenset": frozenset,
    "collections.deque": lambda items=(), maxlen=None: [
        MARK,
        "deque",
        maxlen,
    ],  # the pickle appends the items
}
for _module in ("numpy.core.multiarray", "numpy._core.multiarray"):
    _BY_NAME[f"{_module}._reconstruct"] = lambda *_: _Array()
    _BY_NAME[f"{_module}.scalar"] = lambda dtype, data: np.frombuffer(data, dtype.code)[0]
for _module in ("pathlib", "pathlib._local"):
    _BY_NAME |= {f"{_module}.PosixPath": Path, f"{_module}.PurePosixPath": PurePosixPath}


def load(path: Path) -> Any:
    with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _BY_NAME.items()]):
        return torch.load(path, map_location="cpu", weights_only=True)
