"""Which buffers a module has, and which of its weights are pruned. Training may change both.

Each such fact passes for an attribute, with a name like "(buffer) mean". So it is saved and put back as any other is.
"""

from torch import nn
from torch.nn.utils import prune

from steadytrain.torch_private import buffers_of, is_persistent


def is_slot(name: str) -> bool:
    return name.startswith("(")


def pruned_in(module: nn.Module) -> list[str]:
    masked = (name[: -len("_mask")] for name, _ in buffers_of(module).items() if name.endswith("_mask"))
    return [name for name in masked if hasattr(module, f"{name}_orig")]


def slots_of(module: nn.Module) -> dict[str, bool]:
    """A buffer's value says whether it is persistent."""
    pruned = pruned_in(module)
    masks = [f"{name}_mask" for name in pruned]
    buffers = (name for name, _ in buffers_of(module).items() if name not in masks)
    return {f"(pruned) {name}": True for name in pruned} | {
        f"(buffer) {name}": is_persistent(module, name) for name in buffers
    }


def set_slot(module: nn.Module, slot: str, value: bool | None) -> None:
    """None removes it. A new buffer or mask is blank, and gets its values when the weights are loaded."""
    if slots_of(module).get(slot) == value:
        return
    kind, _, name = slot.partition(" ")
    if kind == "(pruned)":
        (prune.identity if value else _undo_pruning)(module, name)
        return
    present = getattr(module, name, None)
    if hasattr(module, name):
        delattr(module, name)
    if value is not None:
        module.register_buffer(name, present, persistent=value)


def _undo_pruning(module: nn.Module, name: str) -> None:
    """torch's own way leaves the weight masked."""
    unmasked = (weight := module.get_parameter(f"{name}_orig")).data
    prune.remove(module, name)
    weight.data = unmasked
