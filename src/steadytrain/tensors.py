"""Helpers for nested containers of tensors, and for tensors that FSDP has sharded."""

import copy
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_PLAIN = frozenset({float, int, bool, str, type(None), torch.Size})


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of nested dicts, lists and tuples, with `function` applied to each tensor."""
    if type(tree) in _PLAIN:  # sooner told than that it is no tensor
        return tree
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        # A shallow copy keeps the version metadata of a module's state_dict.
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(tree, list):
        return [map_tensors(function, value) for value in tree]
    if isinstance(tree, tuple):
        values = [map_tensors(function, value) for value in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else tuple(values)
    if isinstance(tree, UserDict):  # as transformers' BatchEncoding is
        wrapper = copy.copy(tree)
        wrapper.data = map_tensors(function, tree.data)
        return wrapper
    return tree


def cloned(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def to_device(tree: Any, device: torch.device) -> Any:
    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.device.type == "cpu":
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, tree)


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and nothing is sharded until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, parameter: Any) -> Tensor:
    """`tensor` on the parameter's device, and cut to this process's shard if the parameter is."""
    tensor = tensor.to(parameter.device)
    if is_sharded(parameter) and not is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor


def differing_tensors(one: Mapping[str, Any], other: Mapping[str, Any], both_only: bool = False) -> list[str]:
    """The names of those that do not have the same bits. A collective, if any is sharded."""
    return [
        name
        for name, value in one.items()
        if isinstance(value, Tensor)
        and (not torch.equal(_bytes(value), _bytes(other[name])) if name in other else not both_only)
    ]


def _bytes(tensor: Tensor) -> Tensor:
    tensor = whole(tensor.detach()).cpu()
    return (
        (tensor.dequantize() if tensor.is_quantized else tensor.to_dense())
        .contiguous()
        .view(-1)
        .view(torch.uint8)
    )
