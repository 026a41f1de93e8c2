"""Saves and loads a module, with all of its state that `state_dict` leaves out."""

import copy
import difflib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import buffers_of, is_persistent
from steadytrain.state.modes import set_modes
from steadytrain.state.packing import copied
from steadytrain.state.stored import Stored
from steadytrain.tensors import is_sharded, placed_like


def buffer_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the full name, the module and the local name of each buffer, even of one that is None for now."""
    for prefix, module in model.named_modules():
        for name, _ in buffers_of(module).items():  # a scripted module's has no other way to iterate
            yield f"{prefix}.{name}".lstrip("."), module, name


def load_weights(model: nn.Module, weights: State) -> None:
    """Loads a `state_dict` of this same model, even if its buffers have changed shape or its tensors are `Stored`."""
    placed = copy.copy(weights)
    if stored := {key: weight for key, weight in weights.items() if isinstance(weight, Stored)}:
        present = model.state_dict(keep_vars=True)
        placed.update((key, weight.for_loading_into(present.get(key))) for key, weight in stored.items())
    for key, module, name in buffer_slots(model):
        if key in placed and _shape(buffers_of(module)[name]) != _shape(placed[key]):
            _replace(model, module, name, placed[key])
    for key, current in model.state_dict(keep_vars=True).items():
        if key in placed and key.endswith("_extra_state"):
            placed[key] = copied(placed[key])  # the module keeps the object that it is given
        elif key in placed and is_sharded(current):
            placed[key] = placed_like(placed[key], current)
    model.load_state_dict(placed)


def _shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None or is_lazy(tensor) else tensor.shape


def _replace(model: nn.Module, module: nn.Module, name: str, value: Tensor | None) -> None:
    present = buffers_of(module)[name]
    if present is None or not is_lazy(present):
        beside = next(model.parameters(), value) if present is None else present
        buffers_of(module)[name] = (
            None if value is None or beside is None else value.to(beside.device, copy=True)
        )


class Buffers:
    """Saves and loads the buffers that `state_dict` leaves out; or all buffers, where each process has its own."""

    def __init__(self, model: nn.Module, persistent_too: bool = False) -> None:
        self._model, self._persistent_too = model, persistent_too

    def state_dict(self) -> State:
        return {
            key: buffers_of(module)[name]
            for key, module, name in buffer_slots(self._model)
            if self._persistent_too or not is_persistent(module, name) or buffers_of(module)[name] is None
        }

    def load_state_dict(self, state: State) -> None:
        for key, module, name in buffer_slots(self._model):
            if key not in state:
                continue
            saved, present = state[key], buffers_of(module)[name]
            if isinstance(saved, Stored):
                saved = saved.for_loading_into(present)
            if present is not None and _shape(saved) == _shape(present) and present.is_contiguous():
                present.detach().copy_(saved)
            else:
                _replace(self._model, module, name, saved)


def has_extra_state(owner: Any) -> bool:
    """Returns whether an object is a module that defines `get_extra_state`."""
    return isinstance(owner, nn.Module) and type(owner).get_extra_state is not nn.Module.get_extra_state


class ExtraState:
    """Saves and loads the modules' `get_extra_state` apart from the weights, since each process has its own."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {name: module for name, module in model.named_modules() if has_extra_state(module)}

    def state_dict(self) -> State:
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def load_state_dict(self, state: State) -> None:
        for name in self._modules.keys() & state.keys():
            self._modules[name].set_extra_state(state[name])


class Flags:
    """Saves and loads which modules are in train mode, and which parameters require gradients.

    Only what differs from the model as it was built is restored, so a resume that drops `policy.freeze` still thaws.
    `in_eval` is for the tools, which build no policy.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._present()

    def _present(self) -> dict[str, dict[str, bool]]:
        return {
            "training": {name: module.training for name, module in self._model.named_modules()},
            "requires_grad": {
                name: parameter.requires_grad for name, parameter in self._model.named_parameters()
            },
        }

    def state_dict(self) -> State:
        present = self._present()
        changed = {
            kind: {name: flag for name, flag in flags.items() if flag != self._built[kind].get(name)}
            for kind, flags in present.items()
        }
        return {
            **changed,
            "in_eval": [name for name, training in present["training"].items() if not training],
        }

    def load_state_dict(self, state: State) -> None:
        training, trainable = (self._built[kind] | state[kind] for kind in ("training", "requires_grad"))
        set_modes(
            self._model,
            {module for name, module in self._model.named_modules() if not training.get(name, True)},
        )
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad = trainable.get(name, parameter.requires_grad)


def matching(model: nn.Module, patterns: Any, key: str) -> set[Tensor]:
    """Returns the parameters with any name that matches a glob pattern, and refuses a pattern that matches none.

    `key` is the setting that holds the patterns.
    """
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not (
        patterns
        and isinstance(patterns, list | tuple)
        and all(isinstance(pattern, str) for pattern in patterns)
    ):
        raise UsageError(f"{key} must be a pattern on parameter names, such as 'head.*', or a list of them.")
    named, found = dict(model.named_parameters(remove_duplicate=False)), set[Tensor]()
    for pattern in patterns:
        matches = {parameter for name, parameter in named.items() if fnmatchcase(name, pattern)}
        if not matches:
            nearest = difflib.get_close_matches(pattern.strip("*"), named, n=5, cutoff=0)
            raise UsageError(
                f"{key}: '{pattern}' matches no parameter. The nearest names: {', '.join(nearest)}."
            )
        found |= matches
    return found
