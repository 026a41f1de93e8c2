"""Watches the things that can change in place: objects, containers, arrays, random generators and iterators.

A `Holder` remembers what one of them held, tells what has changed since, and can put it back.
"""

import copy
import gc
import math
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import buffers_of, write_count
from steadytrain.state.slots import is_slot, set_slot, slots_of
from steadytrain.tensors import local_part

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (list, dict, set, deque, tuple, frozenset)
ABSENT: Any = object()  # the value of an attribute that an object does not have

# How many values stand for an array that is too large to compare. A tensor counts most writes, so it needs fewer.
_SAMPLED_VALUES, _SAMPLED_OF_TENSOR = 2**12, 2**8


def is_same(value: Any, other: Any) -> bool:
    """Returns whether two values are the same object, or equal atoms of one type."""
    return value is other or (type(value) is type(other) and type(value) in ATOMS and value == other)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Returns the attributes in an object's `__dict__` and `__slots__`."""
    state: Any = object.__getstate__(owner)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


class Holder:
    """Names a thing by its path. This base class does not watch it, since it cannot change or is saved elsewhere."""

    def __init__(self, path: str, thing: Any) -> None:
        self.path, self.thing = path, thing
        self.is_strict = True  # a change that cannot be saved is refused, and not left to the owner

    def children(self) -> Iterable[tuple[str, Any]]:
        """Returns the values that the thing held, each with the ending of its path."""
        return ()

    def changed(self) -> list[str | None]:
        """Returns the names of the attributes that have changed, or [None] if its contents have."""
        return []

    def get(self, name: Any) -> Any:
        """Returns an attribute's present value, or the thing's contents if `name` is None."""
        raise NotImplementedError

    def set(self, name: Any, value: Any) -> None:
        """Writes a value such as `get` returns into the thing, in place."""
        raise NotImplementedError

    def put_back(self, name: Any) -> None:
        """Restores an attribute, or the contents, to what it was when this holder was made."""
        raise NotImplementedError


class Object(Holder):
    """Watches an object's attributes. These include a module's layers and slots, and with `whole` its weights."""

    def __init__(self, path: str, thing: Any, ignored: Collection[str], whole: bool) -> None:
        super().__init__(path, thing)
        self._ignored, self._is_module, self._is_whole = ignored, isinstance(thing, nn.Module), whole
        self._first_weights = () if whole else {name.removesuffix("_orig") for name in parts_of(thing)}
        self.was = self._attributes()

    def _attributes(self) -> dict[str, Any]:
        found = {
            name: value for name, value in attributes_of(self.thing).items() if name not in self._ignored
        }
        return slots_of(self.thing) | found | self._parts() if self._is_module else found

    def _parts(self) -> dict[str, Any]:
        """Returns the module's watched parts: all with `whole`, or else its layers and any new parameters."""
        return {
            name: part
            for name, part in parts_of(self.thing).items()
            if self._is_whole
            or isinstance(part, nn.Module)
            or (isinstance(part, nn.Parameter) and name.removesuffix("_orig") not in self._first_weights)
        }

    def children(self) -> Iterable[tuple[str, Any]]:
        return ((f".{name}", value) for name, value in self.was.items())

    def changed(self) -> list[str | None]:
        now, was = self._attributes(), self.was
        if list(now) == list(was) and all(map(operator.is_, now.values(), was.values())):  # fast path
            return []
        # Slots come first, since they decide where the rest go.
        names = sorted({**was, **now}, key=lambda name: (0, name) if is_slot(name) else (1, ""))
        return [name for name in names if not is_same(now.get(name, ABSENT), was.get(name, ABSENT))]

    def get(self, name: str) -> Any:
        return self._attributes().get(name, ABSENT)

    def set(self, name: str, value: Any) -> None:
        owner = self.thing
        is_part = self._is_module and (name in parts_of(owner) or isinstance(value, nn.Parameter | nn.Module))
        if self._is_module and is_slot(name):
            set_slot(owner, name, None if value is ABSENT else value)
        elif value is ABSENT:
            if self.get(name) is not ABSENT:
                (delattr if is_part else object.__delattr__)(owner, name)
        elif is_part and name in buffers_of(owner):
            buffers_of(owner)[name] = value
        else:  # past the guard of a frozen dataclass
            (setattr if is_part else object.__setattr__)(owner, name, value)

    def put_back(self, name: str) -> None:
        self.set(name, self.was.get(name, ABSENT))


def parts_of(module: nn.Module) -> dict[str, Any]:
    """Returns a module's own parameters, buffers and children, by name."""
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict(chain(parameters, buffers_of(module).items(), module.named_children()))


class Container(Holder):
    """Watches a list, dict, set or deque, or a tuple for its items. A dict's contents alternate keys and values."""

    def __init__(self, path: str, thing: Any) -> None:
        super().__init__(path, thing)
        self.was = self.get(None)

    def children(self) -> Iterable[tuple[str, Any]]:
        if isinstance(self.thing, set | frozenset):  # whose order gives no path
            return ()
        if not isinstance(self.thing, dict):
            return ((f"[{at}]", item) for at, item in enumerate(self.was))
        pairs = enumerate(zip(self.was[::2], self.was[1::2], strict=True))
        by_key = not self.path.endswith("_hooks")  # torch numbers its hooks across the whole process
        return (
            (f"[{key!r}]" if by_key and type(key) in ATOMS else f"[#{at}]", item) for at, (key, item) in pairs
        )

    def changed(self) -> list[str | None]:
        if isinstance(self.thing, tuple | frozenset):
            return []
        if isinstance(self.thing, set):
            return [] if self.thing == set(self.was) else [None]
        now, was = self.get(None), self.was
        is_intact = len(now) == len(was) and (all(map(operator.is_, now, was)) or all(map(is_same, now, was)))
        return [] if is_intact else [None]

    def get(self, name: None) -> list[Any]:
        return list(chain.from_iterable(self.thing.items()) if isinstance(self.thing, dict) else self.thing)

    def set(self, name: None, value: list[Any]) -> None:
        self.thing.clear()
        if isinstance(self.thing, dict):
            for key, item in zip(value[::2], value[1::2], strict=True):
                self.thing[key] = item
        else:
            (self.thing.update if isinstance(self.thing, set) else self.thing.extend)(value)

    def put_back(self, name: None) -> None:
        self.set(None, self.was)


def size_of(value: Any, limit: int) -> int:
    """Returns about how many bytes a value holds. It stops counting once that is past the limit."""
    if not isinstance(value, CONTAINERS):
        return getattr(value, "nbytes", None) or sys.getsizeof(value)
    size = 1
    for item in value.values() if isinstance(value, dict) else value:
        if (size := size + size_of(item, limit)) > limit:
            break
    return size


class Array(Holder):
    """Watches a tensor or a NumPy array, by comparing it whole, or else by torch's write count and a sample."""

    def __init__(self, path: str, thing: Any, is_copied: bool, is_compared_whole: bool) -> None:
        super().__init__(path, thing)
        self._copy: Any = _host_copy(thing) if is_copied else None
        self._mark = None if is_copied and is_compared_whole else _mark(thing)

    def changed(self) -> list[str | None]:
        if self._mark is not None:
            return [] if _mark(self.thing) == self._mark else [None]
        now = local_part(self.thing.detach()) if isinstance(self.thing, Tensor) else self.thing
        if isinstance(now, Tensor) and now.is_cpu and now.equal(self._copy):  # fast path, which NaN misses
            return []
        is_intact = now.shape == self._copy.shape and np.array_equal(bytes_of(now), bytes_of(self._copy))
        return [] if is_intact else [None]

    def get(self, name: None) -> Any:
        return self.thing.detach() if isinstance(self.thing, Tensor) else self.thing.view(np.ndarray)

    def set(self, name: None, value: Any) -> None:
        if not isinstance(self.thing, Tensor):
            self.thing[...] = value
        elif (present := local_part(self.thing.detach())).shape == value.shape and 0 not in present.stride():
            present.copy_(value)
        else:
            self.thing.data = value.to(self.thing.device, copy=True)

    def put_back(self, name: None) -> None:
        if self._copy is None:
            raise UsageError(
                f"{self.path} has changed in place, and is too large for its first values to have been kept. "
                "Make it a buffer of the model, or return it from state_dict and list it under `untracked`."
            )
        self.set(None, self._copy)
        self._mark = self._mark and _mark(self.thing)  # putting back is itself a write

    @property
    def can_put_back(self) -> bool:
        """Whether the array was small enough for a copy to be kept."""
        return self._copy is not None


def _host_copy(array: Any) -> Any:
    return local_part(array.detach()).to("cpu", copy=True) if isinstance(array, Tensor) else np.array(array)


def bytes_of(array: Any) -> np.ndarray:
    """Returns an array's values as bytes, in which NaN equals itself."""
    if isinstance(array, Tensor):
        flat = array.detach().cpu().resolve_conj().reshape(-1)
        return (
            (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat))
            .view(torch.uint8)
            .numpy()
        )
    return np.frombuffer(array.tobytes(), np.uint8)


def sample_of(array: Any, count: int) -> Any:
    """Returns about `count` of an array's values, evenly spaced."""
    step = math.prod(array.shape) // count + 1
    if not isinstance(array, Tensor):
        return array.flat[::step]
    values = local_part(array.detach())
    if values.is_contiguous():
        return values.view(-1)[::step]
    return values[torch.unravel_index(torch.arange(0, values.numel(), step), values.shape)]


def _mark(array: Any) -> tuple[Any, ...]:
    writes = write_count(array) if isinstance(array, Tensor) and not array.is_inference() else None
    sample = sample_of(array, _SAMPLED_VALUES if writes is None else _SAMPLED_OF_TENSOR)
    return array.shape, writes, bytes_of(sample).tobytes()


def is_generator(value: Any) -> bool:
    """Returns whether a value is a random generator of Python, NumPy or torch."""
    return type(value) is random.Random or isinstance(
        value, torch.Generator | np.random.Generator | np.random.RandomState
    )


class Generator(Holder):
    """Watches a random generator of Python, NumPy or torch."""

    def __init__(self, path: str, thing: Any) -> None:
        super().__init__(path, thing)
        self._was = self.get(None)

    def changed(self) -> list[str | None]:
        now = self.get(None)
        is_intact = (
            now.equal(self._was) if isinstance(now, Tensor) else pickle.dumps(now) == pickle.dumps(self._was)
        )
        return [] if is_intact else [None]

    def get(self, name: None) -> Any:
        if isinstance(self.thing, np.random.Generator):
            return self.thing.bit_generator.state
        return self.thing.getstate() if isinstance(self.thing, random.Random) else self.thing.get_state()

    def set(self, name: None, value: Any) -> None:
        if isinstance(self.thing, np.random.Generator):
            self.thing.bit_generator.state = value
        else:
            (self.thing.setstate if isinstance(self.thing, random.Random) else self.thing.set_state)(value)

    def put_back(self, name: None) -> None:
        self.set(None, copy.copy(self._was))

    def seed(self, seed: int) -> None:
        """Seeds the generator in place."""
        if isinstance(self.thing, np.random.Generator):
            self.set(None, type(self.thing.bit_generator)(seed).state)
        elif isinstance(self.thing, torch.Generator):
            self.thing.manual_seed(seed)
        else:
            self.thing.seed(seed % 2**32)


def is_table(value: Any) -> bool:
    """Returns whether a value is a data frame, or a column of one."""
    return hasattr(type(value), "to_numpy") and hasattr(value, "shape")


class Opaque(Holder):
    """Watches an iterator or a library's table. A change can be seen, but neither saved nor put back."""

    def __init__(self, path: str, thing: Any) -> None:
        super().__init__(path, thing)
        self._was = _position(thing)

    def changed(self) -> list[str | None]:
        return [] if _position(self.thing) == self._was else [None]

    def get(self, name: None) -> Any:
        return self.thing

    def put_back(self, name: None) -> None:
        pass


def _position(thing: Any, depth: int = 3) -> Any:
    """Python has no way to ask an iterator where it stands, so this takes all that shows from outside."""
    if type(thing) in ATOMS:
        return repr(thing)
    if isinstance(thing, list):
        return len(thing)
    if is_table(thing):
        return thing.shape, math.prod(thing.shape) <= _SAMPLED_VALUES and repr(thing.to_numpy().tolist())
    if not (depth and isinstance(thing, Iterator | dict)):
        return id(thing)
    show: Callable[[Any], Any] = len if isinstance(thing, dict) else repr
    return (
        show(thing),
        operator.length_hint(thing),
        [_position(referent, depth - 1) for referent in gc.get_referents(thing)],
    )
