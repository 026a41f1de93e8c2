"""Python's, NumPy's and torch's global generators behind one face, which tells cheaply whether one has moved."""

import ctypes
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_numpys_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined]
_TORCHS = torch.default_generator


class Saved(NamedTuple):
    """A generator's state, for its `restore`."""

    mark: Any
    state: Any


@dataclass(eq=False, slots=True)
class HostGenerator:
    """One of the three."""

    seed: Callable[[int], Any]
    mark: Callable[[], Any]  # two are equal only if the states are
    _get_state: Callable[[], Any]
    _set_state: Callable[[Any], Any]
    _latest: Saved | None = None

    def save(self) -> Saved:
        """Most steps draw from none but torch's, so the state that was read last is often still good."""
        mark = self.mark()
        if self._latest is None or self._latest.mark != mark:
            self._latest = Saved(mark, self._get_state())
        return self._latest

    def restore(self, saved: Saved) -> None:
        if self.mark() != saved.mark:
            self._set_state(saved.state)


@functools.cache  # which also keeps the object alive
def _fields_of(value: Any) -> Any:
    """A view of the bytes of an object that is written in C. Asking for its state would make 624 Python numbers."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


# Each also keeps the spare one of a pair of normal numbers.
HOST_GENERATORS = {
    "python": HostGenerator(
        random.seed, lambda: (_fields_of(_PYTHONS).raw, _PYTHONS.gauss_next), random.getstate, random.setstate
    ),
    "numpy": HostGenerator(
        lambda seed: np.random.seed(seed % 2**32),
        lambda: (_fields_of(_numpys_bits()).raw, _fields_of(_NUMPYS).raw),
        np.random.get_state,
        np.random.set_state,
    ),
    "torch": HostGenerator(
        _TORCHS.manual_seed,
        lambda: _TORCHS.get_state().numpy().tobytes(),
        _TORCHS.get_state,
        _TORCHS.set_state,
    ),
}
