"""What a forward pass changes besides its output: putting that back, and telling what no checkpoint holds."""

import copy
import logging
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.boundary.modules import buffer_slots, has_extra_state
from steadytrain.boundary.packing import copied
from steadytrain.contracts import Task
from steadytrain.tensors import local_part

log = logging.getLogger(__name__)

_TORCHS_OWN = frozenset(vars(nn.Module()))
_COMPARED_VALUES = 2**16  # of a larger tensor, so many are taken at even steps


def held_by(owner: Any, path: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The attributes of an object and what their lists and dicts hold, each with its path."""
    if isinstance(owner, Mapping):
        children: Iterable[tuple[Any, Any]] = owner.items()
    else:
        children = enumerate(owner) if isinstance(owner, list | tuple) else vars(owner).items()
    for name, value in children:
        inner = path if name in ("_modules", "_parameters") else f"{path}.{name}"
        yield inner, value
        if depth and isinstance(value, dict | list | tuple) and len(value) <= 1000:  # a longer one is data
            yield from held_by(value, inner, depth - 1)


def modules_of(task: Task, model: nn.Module) -> dict[str, nn.Module]:
    """The task's own, by path."""
    models = set(model.modules())
    return {
        name: module
        for path, value in held_by(task, "task")
        if isinstance(value, nn.Module)
        for name, module in value.named_modules(prefix=path)
        if module not in models
    }


def _attributes(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _TORCHS_OWN}


def _generator_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class AsFound:
    """Some objects' attributes, parameters and buffers, for `put_back` after a trial."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._attributes = [(owner, _attributes(owner)) for owner in owners.values()]
        self._extra = [
            (owner, copied(owner.get_extra_state(), f"{path}.get_extra_state()"))
            for path, owner in owners.items()
            if has_extra_state(owner)
        ]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        for owner in owners.values():
            if isinstance(owner, nn.Module):
                values += [owner._buffers, *owner._buffers.values(), *owner._parameters.values()]
        self._contents = [(one, copy.copy(one)) for one in values if type(one) in (list, dict, set, deque)]
        self._generators = [(one, state) for one in values if (state := _generator_state(one)) is not None]
        self._tensors = {
            one: local_part(one.detach()).to("cpu", copy=True)
            for one in values
            if isinstance(one, Tensor) and one.layout == torch.strided and not one.is_meta
        }

    def moved(self) -> list[Tensor]:
        return [
            one for one, was in self._tensors.items() if not torch.equal(local_part(one.detach()).cpu(), was)
        ]

    def put_back(self) -> None:
        for tensor in self.moved():
            present, was = local_part(tensor.detach()), self._tensors[tensor]
            if present.shape == was.shape and present.is_contiguous():
                present.copy_(was)
            else:
                tensor.data = was.to(tensor.device)
        for generator, state in self._generators:
            _set_generator_state(generator, state)
        for container, contents in self._contents:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
        for owner, attributes in self._attributes:
            for name in _attributes(owner).keys() - attributes.keys():
                del vars(owner)[name]
            vars(owner).update(attributes)
        for owner, state in self._extra:
            owner.set_extra_state(state)


def as_found(model: nn.Module, task: Task, **others: Any) -> AsFound:
    return AsFound(
        dict(model.named_modules(prefix="model")) | modules_of(task, model) | {"task": task} | others
    )


class RunningState:
    """What every forward pass moves: buffers, and some frozen parameters. Cheap enough to keep at each step."""

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self._slots: list[tuple[Any, str]] = [
            (module._buffers, name) for _, module, name in buffer_slots(model)
        ]
        self._parameters = parameters

    def _tensors(self) -> list[Tensor | None]:
        return [buffers.get(name) for buffers, name in self._slots] + [*self._parameters]

    def copy(self) -> list[Tensor | None]:
        if not (self._slots or self._parameters):
            return []
        return [None if one is None else one.detach().clone() for one in self._tensors()]

    def put_back(self, copies: list[Tensor | None]) -> None:
        for tensor, before in zip(self._tensors(), copies, strict=False):
            if (
                tensor is not None
                and before is not None
                and tensor.shape == before.shape
                and 0 not in _strides(tensor)
            ):
                tensor.detach().copy_(before)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """0 among them marks an expanded view, which cannot be written to."""
    return tensor.stride() if tensor.layout == torch.strided else ()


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
            values = _attributes(owner) if with_task or owner is not self._task else {}
            if with_task and path in self._own_modules:
                values |= owner._buffers | {
                    name: one.detach() for name, one in owner.named_parameters(recurse=False)
                }
            for name, value in values.items():
                # Pruning, the older weight and spectral norms, and recurrent layers work these out anew in each pass.
                if not (
                    hasattr(owner, f"{name}_orig") or hasattr(owner, f"{name}_g") or name == "_flat_weights"
                ):
                    found[f"{path}.{name}"] = _fingerprint(value)
        return found

    def warn(self) -> None:
        present = self._present(
            with_task=not self._task.state_dict()
        )  # a task that saves anything knows its state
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


def _fingerprint(value: Any, depth: int = 3) -> Any:
    """None where it holds no number."""
    if (state := _generator_state(value)) is not None:
        value = state
    if isinstance(value, nn.Parameter):
        return None
    if depth and type(value) in (list, tuple, dict, set, deque):
        items = islice(reversed(list(value.values() if isinstance(value, dict) else value)), 1000)
        return [one for item in items if (one := _fingerprint(item, depth - 1)) is not None] or None
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        flat = local_part(value.detach()).flatten()
        sample = flat[:: len(flat) // _COMPARED_VALUES + 1].cpu().clone(memory_format=torch.contiguous_format)
        return value.shape, sample.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.reshape(-1)[:: value.size // _COMPARED_VALUES + 1].tobytes()
    return repr(value) if isinstance(value, int | float) else None
