"""Tracks which buffers a module has, which weights are pruned, and the weights' order. Training may change all three.

Each such fact is a slot: a pseudo-attribute with a name like "(buffer) mean", saved and put back as any other is.
"""

import sys
from typing import Any

from torch import nn
from torch.nn.utils import prune

from steadytrain.hardware.torch_private import buffers_of, is_persistent

# Slots are set in the order of their names. This one comes last, since pruning moves a weight to the end.
_ORDER = "(weights)"


def is_slot(name: str) -> bool:
    """Returns whether a name is that of a slot, and not of a real attribute."""
    return name.startswith("(")


def pruned_in(module: nn.Module) -> list[str]:
    """Returns the names of a module's own weights that `torch.nn.utils.prune` has masked."""
    masked = (name[: -len("_mask")] for name, _ in buffers_of(module).items() if name.endswith("_mask"))
    return [name for name in masked if hasattr(module, f"{name}_orig")]


def slots_of(module: nn.Module) -> dict[str, Any]:
    """Returns a module's slots by name. The value of a buffer's slot says whether it is persistent."""
    pruned = pruned_in(module)
    masks = [f"{name}_mask" for name in pruned]
    buffers = (name for name, _ in buffers_of(module).items() if name not in masks)
    return {
        **{f"(buffer) {name}": is_persistent(module, name) for name in buffers},
        **{f"(pruned) {name}": True for name in pruned},
        # Interned, so that a snapshot tells by identity alone that nothing has changed.
        _ORDER: sys.intern(".".join(_weights_of(module))),
    }


def set_slot(module: nn.Module, slot: str, value: Any) -> None:
    """Sets a slot, or with None removes it. A new buffer or mask is blank until the weights are loaded."""
    if slots_of(module).get(slot) == value:
        return
    kind, _, name = slot.partition(" ")
    if kind == "(pruned)":
        (prune.identity if value else _undo_pruning)(module, name)
    elif kind == "(buffer)":
        _set_buffer(module, name, value)
    else:
        _put_in_order(module, value.split("."))


def _weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _set_buffer(module: nn.Module, name: str, persistent: bool | None) -> None:
    present = getattr(module, name, None)
    if hasattr(module, name):
        delattr(module, name)
    if persistent is not None:
        module.register_buffer(name, present, persistent)


def _put_in_order(module: nn.Module, names: list[str]) -> None:
    """Registers the weights again in this order, since an optimizer that is built later knows them by position."""
    weights = _weights_of(module)
    for name in filter(weights.__contains__, names):
        delattr(module, name)
        setattr(module, name, weights[name])


def _undo_pruning(module: nn.Module, name: str) -> None:
    """Removes a weight's mask and restores its values. `prune.remove` alone would leave the weight masked."""
    unmasked = (weight := module.get_parameter(f"{name}_orig")).data
    prune.remove(module, name)
    weight.data = unmasked
