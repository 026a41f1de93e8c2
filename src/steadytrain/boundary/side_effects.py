"""Puts back what a forward pass changes besides its output."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.boundary.modules import buffer_slots, has_extra_state
from steadytrain.boundary.packing import copied
from steadytrain.contracts import Task
from steadytrain.tensors import local_part
from steadytrain.torch_private import buffers_of

_TORCHS_OWN = frozenset(vars(nn.Module()))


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


def attributes_of(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _TORCHS_OWN}


def is_dense(value: Any) -> bool:
    """A tensor of the ordinary kind, whose values can be copied and compared."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested or is_lazy(value))
    )


def generator_state(value: Any) -> Any:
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

    def __init__(self, owners: Mapping[str, Any], spared: Callable[[Tensor], bool] = lambda _: False) -> None:
        """The values of `spared` tensors are not copied, nor put back."""
        self._attributes = [(owner, attributes_of(owner)) for owner in owners.values()]
        self._extra = [
            (owner, copied(owner.get_extra_state(), f"{path}.get_extra_state()"))
            for path, owner in owners.items()
            if has_extra_state(owner)
        ]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        modules = [owner for owner in owners.values() if isinstance(owner, nn.Module)]
        self._buffers = [(buffers, dict(buffers.items())) for buffers in map(buffers_of, modules)]
        for module in modules:
            values += [*module.buffers(recurse=False), *module.parameters(recurse=False)]
        self._contents = [(one, copy.copy(one)) for one in values if type(one) in (list, dict, set, deque)]
        self._generators = [(one, state) for one in values if (state := generator_state(one)) is not None]
        self._tensors = {
            one: local_part(one.detach()).to("cpu", copy=True)
            for one in values
            if is_dense(one) and not spared(one)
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
        for buffers, before in self._buffers:
            for name in set(buffers.keys()) - before.keys():
                del buffers[name]
            for name, buffer in before.items():
                buffers[name] = buffer
        for owner, attributes in self._attributes:
            for name in attributes_of(owner).keys() - attributes.keys():
                del vars(owner)[name]
            vars(owner).update(attributes)
        for owner, state in self._extra:
            owner.set_extra_state(state)


def as_found(model: nn.Module, task: Task, spared: Callable[[Tensor], bool], **others: Any) -> AsFound:
    owners = dict(model.named_modules(prefix="model")) | modules_of(task, model) | {"task": task} | others
    return AsFound(owners, spared)


class Files(Protocol):
    """Where tensors that have not changed lie, so that they need no copy in memory."""

    def holds(self, tensor: Tensor) -> bool: ...
    def put_back(self, tensor: Tensor) -> None: ...


class RunningState:
    """What every forward pass moves: buffers, and these parameters. Cheap enough to keep at each step."""

    def __init__(self, model: nn.Module, parameters: list[Tensor], files: Files) -> None:
        self._slots: list[tuple[Any, str]] = [
            (buffers_of(module), name) for _, module, name in buffer_slots(model)
        ]
        self._parameters, self._files = parameters, files

    def _tensors(self) -> list[Tensor | None]:
        return [buffers[name] for buffers, name in self._slots] + [*self._parameters]

    def copy(self) -> list[Tensor | None]:
        """A tensor that a file holds stands for itself."""
        if not (self._slots or self._parameters):
            return []
        return [
            one if one is None or self._files.holds(one) else one.detach().clone() for one in self._tensors()
        ]

    def put_back(self, copies: list[Tensor | None]) -> None:
        for tensor, before in zip(self._tensors(), copies, strict=False):
            if tensor is not None and tensor is before:
                if not self._files.holds(tensor):
                    self._files.put_back(tensor)
            elif (
                tensor is not None
                and before is not None
                and tensor.shape == before.shape
                and 0 not in _strides(tensor)
            ):
                tensor.detach().copy_(before)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """0 among them marks an expanded view, which cannot be written to."""
    return tensor.stride() if tensor.layout == torch.strided else ()
