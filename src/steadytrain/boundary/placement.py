"""Saved states lie on the host. Those of their tensors that were on the device go back there, and no others."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadytrain.tensors import is_sharded, map_tensors, to_device


def paths_on_device(state: Any) -> list[str]:
    """Of a packed state. A sharded tensor is left to its owner, who alone knows how to cut it."""
    paths: list[str] = []

    def note(path: str, tensor: Tensor) -> None:
        if not (tensor.is_cpu or tensor.is_meta or is_sharded(tensor)):
            paths.append(path)

    _map_with_paths(note, state)
    return paths


def put_on_device(state: Any, paths: Collection[str], device: torch.device) -> Any:
    if not paths:
        return state
    wanted = set(paths)
    return _map_with_paths(lambda path, one: to_device(one, device) if path in wanted else one, state)


def _map_with_paths(function: Callable[[str, Tensor], Any], tree: Any, path: str = "") -> Any:
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = _map_with_paths(function, value, f"{path}/{key}")
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_map_with_paths(function, one, f"{path}/{at}") for at, one in enumerate(tree))
    return map_tensors(partial(function, path), tree)
