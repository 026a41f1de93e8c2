"""Turns a state into what `torch.load(weights_only=True)` reads, and back. The forms are part of the disk format."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from steadytrain.errors import UsageError
from steadytrain.state.stored import Stored
from steadytrain.tensors import cloned, is_sharded, map_tensors, to_device

# A value that torch would not read becomes the list [MARK, its kind, a setting, *its items].
MARK = "__packed__"

_AS_THEY_ARE = frozenset(
    {type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device, Stored}
)
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[Any, Any] = {None: None, **{kind.__name__: kind for kind in (int, float, list, dict, set)}}
_UNPACKERS: dict[str, Any] = {
    "array": lambda layout, items: _array(layout, items[0]),
    "number": lambda layout, items: _array(layout, items[0])[()],
    "bytes": lambda _, items: bytes(items),
    "deque": lambda maxlen, items: deque(items, maxlen),
    "set": lambda _, items: set(items),
    "frozenset": lambda _, items: frozenset(items),
    "range": lambda bounds, _: range(*bounds),
    "PosixPath": lambda text, _: Path(text),
    "PurePosixPath": lambda text, _: PurePosixPath(text),
    "pairs": lambda kind, items: _DICTS[kind](dict(items)),
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
}


def pack(value: Any, path: str) -> Any:
    """Returns a value in a form that torch reads safely: new containers with the same tensors. Errors use `path`."""
    kind = type(value)
    if kind in _AS_THEY_ARE or (isinstance(value, Tensor) and _is_ordinary(value)):
        return value
    if kind in (list, tuple):
        return kind(_pack_items(value, path))
    if kind in _DICTS.values() and all(type(key) in _AS_THEY_ARE for key in value):
        packed = copy.copy(value)  # with the version metadata of a module's state_dict
        for key, item in value.items():
            if type(item) not in _AS_THEY_ARE:
                packed[key] = pack(item, f"{path}[{key!r}]")
        return packed
    if form := _packed_form(value, path):
        return [MARK, *form]
    if kind in torch.serialization.get_safe_globals():
        return copy.deepcopy(value)
    raise UsageError(
        f"{path} is a {kind.__name__}, which a checkpoint cannot hold. Save tensors, NumPy values, numbers, text "
        "and paths, in plain lists, tuples, dicts, sets and deques."
    )


def _is_ordinary(tensor: Tensor) -> bool:
    """Returns whether a tensor's copy on the host is a plain `Tensor`, and not a subclass."""
    return type(tensor) is Tensor or is_sharded(tensor) or type(tensor.detach().new_empty(0).cpu()) is Tensor


def _pack_items(items: Any, path: str) -> list[Any]:
    return [
        item if type(item) in _AS_THEY_ARE else pack(item, f"{path}[{at}]") for at, item in enumerate(items)
    ]


def _packed_form(value: Any, path: str) -> list[Any] | None:
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return ["array" if kind is np.ndarray else "number", (dtype_to_descr(value.dtype), value.shape), data]
    if kind in (deque, set, frozenset, bytes):
        return [kind.__name__, getattr(value, "maxlen", None), *_pack_items(value, path)]
    if kind is range:
        return ["range", (value.start, value.stop, value.step)]
    if kind in (PosixPath, PurePosixPath):
        return [kind.__name__, str(value)]
    if kind in _DICTS.values():
        head: list[Any] = ["pairs", kind.__name__]
    elif kind is defaultdict and value.default_factory in _FACTORIES.values():
        head = ["defaultdict", getattr(value.default_factory, "__name__", None)]
    else:
        return None
    return [*head, *((pack(key, f"A key of {path}"), pack(value[key], f"{path}[{key!r}]")) for key in value)]


def _array(layout: tuple[Any, tuple[int, ...]], data: Tensor) -> np.ndarray:
    description, shape = layout
    # frombuffer refuses objects, so a stranger's bytes never become pointers.
    return np.frombuffer(data.numpy(), descr_to_dtype(description)).reshape(shape).copy()


def unpack(value: Any) -> Any:
    """Rebuilds the value that `pack` was given. The containers are new, and the tensors are the same."""
    if isinstance(value, dict):
        unpacked = copy.copy(value)
        for key, item in value.items():
            unpacked[key] = unpack(item)
        return unpacked
    if not (isinstance(value, list) or type(value) is tuple):
        return value
    items = [item if type(item) in _AS_THEY_ARE else unpack(item) for item in value]
    if isinstance(value, list) and items and isinstance(items[0], str) and items[0] == MARK:
        return _UNPACKERS[items[1]](items[2], items[3:])
    return items if isinstance(value, list) else tuple(items)


def copied(state: Any, path: str = "The state") -> Any:
    """Returns an unpacked deep copy of a state, which may be packed or not."""
    # A fast path for a stream's state, which is copied at every step.
    if type(state) is dict and _AS_THEY_ARE.issuperset(map(type, state.values())):
        return dict(state)
    return unpack(cloned(pack(state, path)))


def paths_on_device(state: Any) -> list[str]:
    """Returns the paths of a packed state's tensors that are on an accelerator.

    A sharded tensor is left to its owner, who alone knows how to cut it.
    """
    paths: list[str] = []

    def note(path: str, tensor: Tensor) -> None:
        if not (tensor.is_cpu or tensor.is_meta or is_sharded(tensor)):
            paths.append(path)

    _map_with_paths(note, state)
    return paths


def put_on_device(state: Any, paths: Collection[str], device: torch.device) -> Any:
    """Returns the state with the tensors at these paths, which `paths_on_device` gave, moved to the device."""
    if not paths:
        return state
    wanted = set(paths)
    return _map_with_paths(
        lambda path, tensor: to_device(tensor, device) if path in wanted else tensor, state
    )


def _map_with_paths(function: Callable[[str, Tensor], Any], tree: Any, path: str = "") -> Any:
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = _map_with_paths(function, value, f"{path}/{key}")
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_map_with_paths(function, item, f"{path}/{at}") for at, item in enumerate(tree))
    return map_tensors(partial(function, path), tree)
