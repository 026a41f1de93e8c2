"""Finds the numbers that users' objects hold, by path, so that two trainers can be told apart."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

import steadytrain
from steadytrain.app.sources import imported_sources
from steadytrain.boundary.side_effects import attributes_of, held_by
from steadytrain.boundary.unsaved import fingerprint, is_recomputed
from steadytrain.engine import Trainer

_DEPTH = 4
_OF_OPTIMIZERS = ("state", "param_groups", "optimizer")  # and of schedulers; the checkpoint has these


def fingerprints(trainer: Trainer) -> dict[str, Any]:
    """With those of their classes and modules. Our own classes' attributes are saved, or do not matter."""
    owners: dict[str, Any] = dict(trainer.parallel.model.named_modules(prefix="model"))
    owners |= {"task": trainer.parallel.task, "update": trainer.step.update, "data": trainer.data}
    owners |= {f"policy.{name}": one for name, one in trainer.policies.items()}
    owners |= trainer.all_optimizers.by_key("optimizer") | trainer.all_optimizers.by_key("scheduler")
    for source in imported_sources().values():
        if source.module in sys.modules and not _is_ours(source.module):
            owners[str(source.module)] = sys.modules[str(source.module)]
    seen = set(map(id, owners.values()))
    return {path: value for name, owner in owners.items() for path, value in _walk(owner, name, seen, _DEPTH)}


def _is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == steadytrain.__name__


def _walk(owner: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    is_ours = _is_ours(type(owner).__module__)
    buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
    saved = _OF_OPTIMIZERS if hasattr(owner, "step") else ()
    for name, value in (attributes_of(owner) | buffers).items():
        if name.startswith("__") or is_recomputed(owner, name) or name in saved:
            continue
        if not is_ours and (print_ := fingerprint(value)) is not None:
            yield f"{path}.{name}", print_
        inner = [(f"{path}.{name}", value)]
        if isinstance(value, dict | list | tuple) and len(value) <= 1000:
            inner = list(held_by(value, f"{path}.{name}", 1))
        for place, one in inner:
            if depth and id(one) not in seen and _may_hold_state(one, owner):
                seen.add(id(one))
                yield from _walk(one, place, seen, depth - 1)
    for place, child in owner.named_children() if isinstance(owner, nn.Module) else ():
        if id(child) not in seen:  # of a module that a task holds
            seen.add(id(child))
            yield from _walk(child, f"{path}.{place}", seen, depth)


def _may_hold_state(value: Any, owner: Any) -> bool:
    if isinstance(value, type):  # a class attribute, in the module that defines the class
        return isinstance(owner, ModuleType) and value.__module__ == owner.__name__
    kind = type(value).__module__.partition(".")[0]
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, ModuleType | FunctionType | Trainer)
        and kind not in sys.stdlib_module_names - {"types", "argparse"}
    )
