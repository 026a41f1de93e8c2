"""Seeds, and the state of the global random generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from steadytrain.contracts import State
from steadytrain.host_generators import HOST_GENERATORS


def derive_seed(*address: int | str) -> int:
    """A seed that depends on the address alone, such as (seed, "order", epoch)."""
    return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=7).digest(), "little")


def seed_host(seed: int) -> None:
    for generator in HOST_GENERATORS.values():
        generator.seed(seed)


def seed_everything(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


class Generators:
    """Python's, NumPy's and torch's global generators, and the device's."""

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
    with ExitStack() as afterwards:
        for generator in HOST_GENERATORS.values():
            afterwards.callback(generator.restore, generator.save())
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            afterwards.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
