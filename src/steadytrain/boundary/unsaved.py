"""Names what changes in training and is in no checkpoint."""

import logging
from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from steadytrain.boundary.modules import has_extra_state
from steadytrain.boundary.side_effects import attributes_of, generator_state, is_dense, modules_of
from steadytrain.contracts import Task
from steadytrain.tensors import local_part

log = logging.getLogger(__name__)

_COMPARED_VALUES = 2**13  # of a larger tensor, so many are taken at even steps


class UnsavedAttributes:
    """Watches the plain numbers and tensors of the model and the task, which no `state_dict` has."""

    def __init__(self, model: nn.Module, task: Task, driven: Collection[str]) -> None:
        own = modules_of(task, model)
        modules = dict(model.named_modules(prefix="model")) | own
        self._owners: dict[str, Any] = {
            path: one for path, one in modules.items() if not has_extra_state(one)
        }
        self._owners["task"], self._task, self._own_modules = task, task, own
        self._silent = set(driven)
        self._first = self._present(with_task=True)

    def _present(self, with_task: bool) -> dict[str, Any]:
        found = {}
        for path, owner in self._owners.items():
            values = attributes_of(owner) if with_task or owner is not self._task else {}
            if with_task and path in self._own_modules:
                values |= dict(owner.named_buffers(recurse=False)) | {
                    name: one.detach() for name, one in owner.named_parameters(recurse=False)
                }
            for name, value in values.items():
                if not is_recomputed(owner, name):
                    found[f"{path}.{name}"] = fingerprint(value)
        return found

    def warn(self) -> None:
        # A task that saves anything is taken to know its own state.
        present = self._present(with_task=not self._task.state_dict())
        changed = [
            path for path, now in present.items() if now != self._first.get(path) and path not in self._silent
        ]
        self._silent.update(changed)
        if changed:
            log.warning(
                "Changed in training, but not saved: %s. If a later step reads it, a resume or rollback is not "
                "exact. Make it a buffer, or return it from a module's get_extra_state or the task's state_dict.",
                ", ".join(changed[:8]) + (f" and {len(changed) - 8} more" if len(changed) > 8 else ""),
            )


def is_recomputed(owner: Any, name: str) -> bool:
    """Pruning, the older weight and spectral norms, and recurrent layers work these out anew in each pass."""
    return hasattr(owner, f"{name}_orig") or hasattr(owner, f"{name}_g") or name == "_flat_weights"


def fingerprint(value: Any, depth: int = 3) -> Any:
    """None where it holds no number."""
    if (state := generator_state(value)) is not None:
        value = state
    if isinstance(value, nn.Parameter):
        return None
    if depth and type(value) in (list, tuple, dict, set, deque):
        items = islice(reversed(list(value.values() if isinstance(value, dict) else value)), 1000)
        return [one for item in items if (one := fingerprint(item, depth - 1)) is not None] or None
    if is_dense(value):
        flat = local_part(value.detach()).flatten()
        return value.shape, hash(repr(flat[:: len(flat) // _COMPARED_VALUES + 1].tolist()))
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.reshape(-1)[:: value.size // _COMPARED_VALUES + 1].tobytes()
    return repr(value) if isinstance(value, int | float) else None
