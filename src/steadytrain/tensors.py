"""Helpers for nested containers of tensors, and for tensors that FSDP has sharded."""

import copy
import dataclasses
import functools
import sys
from collections import UserDict, UserList
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = frozenset({float, int, bool, str, type(None), torch.Size})


def map_tensors(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Returns a copy of nested containers and dataclasses, with `function` applied to each tensor.

    It is also applied to any other value that `is_leaf` accepts.
    """
    if type(tree) in _PLAIN:  # quicker than `isinstance(tree, Tensor)`
        return tree
    if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)):
        return function(tree)
    if isinstance(tree, dict):
        # A shallow copy keeps the version metadata of a module's state_dict.
        mapped = copy.copy(tree)
        for key, value in tree.items():
            if type(value) not in _PLAIN:
                mapped[key] = map_tensors(function, value, is_leaf)
        return mapped
    if isinstance(tree, list):
        return [item if type(item) in _PLAIN else map_tensors(function, item, is_leaf) for item in tree]
    if isinstance(tree, tuple):
        values = [map_tensors(function, value, is_leaf) for value in tree]
        return tree._make(values) if hasattr(tree, "_make") else tuple(values)
    if not (names := _attributes_with_data(tree)):
        return tree
    holder = copy.copy(tree)
    for name in names:  # past the guard of a frozen dataclass
        object.__setattr__(holder, name, map_tensors(function, getattr(tree, name), is_leaf))
    return holder


def _attributes_with_data(holder: Any) -> list[str]:
    if isinstance(holder, UserDict | UserList):  # as transformers' BatchEncoding is
        return ["data"]
    if dataclasses.is_dataclass(type(holder)) and not isinstance(holder, nn.Module):
        return [field.name for field in dataclasses.fields(holder) if hasattr(holder, field.name)]
    return list(vars(holder)) if isinstance(holder, SimpleNamespace) else []


def cloned(tree: Any) -> Any:
    """Returns a copy of nested containers, with each tensor detached and cloned."""
    return map_tensors(lambda tensor: tensor.detach().clone(), tree)


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns all the tensors in nested containers."""
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def to_device(tree: Any, device: torch.device) -> Any:
    """Returns nested containers with their tensors on the device. Where that has no float64, they become float32.

    An object with a `to` of its own, such as a `PackedSequence` or a graph, moves itself.
    """

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            own = copy.copy(leaf)  # many move in place, and a dataset may hand out the same object again
            return own if (moved := own.to(device)) is None else moved
        if leaf.dtype == torch.float64 and not has_float64(device):
            leaf = leaf.float()
        if device.type == "cuda" and leaf.is_cpu and leaf.layout == torch.strided:
            # Pinning keeps the strides, which an expanded tensor could not be written through.
            pinned = (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()
            return pinned.to(device, non_blocking=True)
        return leaf.to(device)

    return map_tensors(move, tree, _moves_itself)


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, dict | UserDict)


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Returns whether the device has float64. MPS does not, though many datasets get it from NumPy or Python."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def is_sharded(tensor: Tensor) -> bool:
    """Returns whether the tensor is a `DTensor`, as FSDP's parameters are."""
    # The module is slow to import, and nothing is sharded until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Returns this process's shard of a sharded tensor, and any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Returns all of a tensor. For a sharded one this is a collective, which every process must call."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Returns the tensor on the parameter's device, cut to this process's shard if the parameter is sharded."""
    tensor = tensor.to(parameter.device)
    if is_sharded(parameter) and not is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor


def differing_tensors(
    first: Mapping[str, Any], other: Mapping[str, Any], both_only: bool = False
) -> list[str]:
    """Returns the names of the tensors in `first` that `other` lacks, or has with different bits.

    With `both_only`, those that it lacks are left out. If any tensor is sharded, every process must call this.
    """
    return [
        name
        for name, value in first.items()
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


def nodes_behind(result: Tensor) -> Iterator[Any]:
    """Yields each autograd node that the result's backward pass would run."""
    pending: list[Any] = [result.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def is_dense(value: Any) -> bool:
    """Returns whether the value is a tensor of the ordinary kind, whose values can be copied and compared."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested or nn.parameter.is_lazy(value))
    )
