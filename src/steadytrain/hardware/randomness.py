"""Seeds, saves and restores the global random generators of Python, NumPy and torch."""

import ctypes
import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from steadytrain.contracts import State

_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_numpys_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined]
_TORCHS = torch.default_generator


class Saved(NamedTuple):
    """A generator's state and its mark, as `HostGenerator.save` returns them."""

    mark: Any
    state: Any


@dataclass(eq=False, slots=True)
class HostGenerator:
    """Python's, NumPy's or torch's CPU generator, with a cheap `mark` that shows whether it has moved."""

    seed: Callable[[int], Any]
    mark: Callable[[], Any]  # two marks are equal only if the states are
    _get_state: Callable[[], Any]
    _set_state: Callable[[Any], Any]
    _latest: Saved | None = None

    def save(self) -> Saved:
        """Returns the current state. Most steps draw only from torch, so the last is reused while its mark holds."""
        mark = self.mark()
        if self._latest is None or self._latest.mark != mark:
            self._latest = Saved(mark, self._get_state())
        return self._latest

    def restore(self, saved: Saved) -> None:
        """Puts the generator back in a saved state, if it has moved since."""
        if self.mark() != saved.mark:
            self._set_state(saved.state)


@functools.cache  # the cache also keeps the object alive, as the view needs
def _fields_of(value: Any) -> Any:
    """Returns a live view of a C object's bytes. Asking a generator for its state would make 624 Python numbers."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


# Normal numbers are drawn in pairs, so each mark also covers the spare one that the generator keeps.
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


def derive_seed(*address: int | str) -> int:
    """Returns a 56-bit seed that depends only on the arguments, such as (seed, "order", epoch)."""
    return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=7).digest(), "little")


def seed_host(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's CPU generators, and leaves those of GPUs alone."""
    for generator in HOST_GENERATORS.values():
        generator.seed(seed)


def seed_everything(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's generators, on the CPU and on all GPUs."""
    seed_host(seed)
    torch.manual_seed(seed)


class Generators:
    """Saves and loads, for a checkpoint, the global generators of Python, NumPy, torch and the device."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device if device is not None and device.type != "cpu" else None

    def state_dict(self) -> State:
        version, words, gauss = random.getstate()
        name, keys, *rest = np.random.get_state()
        state = {
            "python": (version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss),
            "numpy": (name, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
            "torch": torch.get_rng_state(),
        }
        if self._device:
            state[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def load_state_dict(self, state: State) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        name, keys, *rest = state["numpy"]
        np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
        torch.set_rng_state(state["torch"].clone())
        if self._device and self._device.type in state:
            torch.get_device_module(self._device).set_rng_state(state[self._device.type], self._device)


@contextmanager
def generators_preserved(device: torch.device | None = None) -> Iterator[None]:
    """Restores the CPU generators and the device's when the block ends, so that its draws do not change the run."""
    with ExitStack() as afterwards:
        for generator in HOST_GENERATORS.values():
            afterwards.callback(generator.restore, generator.save())
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            afterwards.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
