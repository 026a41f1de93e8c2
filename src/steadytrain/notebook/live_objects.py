"""Checks and describes the objects that a caller passes to `fit` or `load`, and resets them between runs."""

import dataclasses
import hashlib
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from steadytrain.config.components import COMPONENTS, Config
from steadytrain.config.live import MARK
from steadytrain.contracts import Policy, State, Task, Update
from steadytrain.data import Datasets
from steadytrain.errors import UsageError
from steadytrain.state import modes
from steadytrain.state.loans import take_back
from steadytrain.state.packing import copied
from steadytrain.tensors import tensors_in

# By model, the names of the parts that its owner keeps in eval mode.
_FIRST_MODES: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# By module, a token of the latest run that has had it in train mode.
_TRAINED_IN: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
# By id, the first state of each task, update or policy that has served in a run and is still alive.
_FIRST_STATES: dict[int, State] = {}


# Checking what was given


def by_key(*, policies: Any = None, valid_sets: Any = None, **objects: Any) -> dict[str, Any]:
    """Checks the objects given to `fit` or `load`, and returns them by their keys in the config, as in data.train."""
    if not isinstance(valid_sets, Mapping | None):
        raise UsageError("valid_sets must be a dict of datasets, by name.")
    datasets = {split: objects.pop(split, None) for split in ("train", "valid", "test", "held_out")}
    datasets |= {f"valid_sets.{name}": dataset for name, dataset in (valid_sets or {}).items()}
    objects |= {f"data.{key}": _dataset(key, dataset) for key, dataset in datasets.items()}
    named = policies if isinstance(policies, Mapping) else _named(policies or ())
    objects |= {f"policy.{name}": policy for name, policy in named.items()}
    objects = {key: content for key, content in objects.items() if content is not None}
    for key, content in objects.items():
        _check_kind(key.partition(".")[0], content)
    return objects


def _check_kind(key: str, given: Any) -> None:
    if key != "data" and not isinstance(given, kind := COMPONENTS[key].classes[0]):
        hint = (
            f' To choose one of conf/, pass the override "{key}={given}".' if isinstance(given, str) else ""
        )
        raise UsageError(f"{key} must be an instance of {kind.__name__}, not {given!r}.{hint}")


def _dataset(key: str, given: Any) -> Any:
    """Returns the dataset for what was given. Tensors or arrays that are columns become a `TensorDataset`."""
    if isinstance(given, DataLoader):
        raise UsageError(
            f"{key} is a DataLoader, whose order a resume could not restore. Pass its dataset, "
            'and override "data.batch_size=N".'
        )
    if isinstance(given, Tensor | np.ndarray):
        given = (given,)
    if (
        isinstance(given, tuple | list)
        and given
        and all(isinstance(part, Tensor | np.ndarray) for part in given)
    ):
        shapes = {part.shape for part in given}
        if isinstance(given, list) and (len(shapes) == 1 or len({shape[:1] for shape in shapes}) > 1):
            return given  # samples, not columns
        if len(lengths := {len(part) for part in given}) > 1:
            raise UsageError(
                f"{key}: the tensors must have one row for each sample, not {sorted(lengths)} rows."
            )
        return TensorDataset(*map(torch.as_tensor, given))
    return given


def _named(policies: Any) -> dict[str, Any]:
    """Names policies by their class, as conf/policy/ names ours: `EarlyStop` is policy.early_stop."""
    named: dict[str, Any] = {}
    for policy in policies if isinstance(policies, Iterable) else [policies]:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(policy).__name__).lower()
        if name in named:
            raise UsageError(f"Two policies would be named '{name}'. Pass them as a dict, by name.")
        named[name] = policy
    return named


# Resetting objects between runs


def renew(content: Any) -> None:
    """Undoes what an earlier run changed in an object. Those changes had stayed in it for the caller to read."""
    if isinstance(content, nn.Module):
        renew_modes(content)
    # A model's changes belong to its weights, and are taken back only when those are replaced.
    if not isinstance(content, nn.Module) or isinstance(content, Task):
        take_back(content)
    if not isinstance(content, Task | Update | Policy):
        return
    if id(content) in _FIRST_STATES:
        content.load_state_dict(copied(_FIRST_STATES[id(content)]))
    else:
        _FIRST_STATES[id(content)] = copied(content.state_dict(), f"{type(content).__name__}.state_dict()")
        weakref.finalize(content, _FIRST_STATES.pop, id(content))


def renew_modes(model: nn.Module) -> None:
    """Puts the model in training mode, except for the parts that its owner had put in eval mode.

    A run leaves the whole model in eval mode, which hides those parts, so they are remembered from before.
    """
    if model.training or model not in _FIRST_MODES:
        resting = modes.left_in_eval(model)
        _FIRST_MODES[model] = {name for name, module in model.named_modules() if module in resting}
    modes.start_training(
        model, {module for name, module in model.named_modules() if name in _FIRST_MODES[model]}
    )


def refuse_modes_left_by_a_run(model: nn.Module) -> None:
    """Raises if an earlier run has left a trainable part in eval mode, which its owner may or may not want."""
    resting = modes.left_in_eval(model)
    awake = {_TRAINED_IN.get(module) for module in model.modules() if module.training}
    unclear = {
        name: module
        for name, module in model.named_modules(prefix="model")
        if module in resting
        and _TRAINED_IN.get(module) not in {None, *awake}
        and any(p.requires_grad for p in module.parameters())
    }
    if unclear:
        before = modes.in_eval(model)
        model.train()  # which its class may have overridden, to say just that
        names = [name for name, module in unclear.items() if module.training]
        modes.set_modes(model, before)
        if names:
            raise UsageError(
                f"{names[0]} is in eval mode, as an earlier run has left it. To train it with its dropout and batch "
                "norm, call model.train() first. To keep it as it is, freeze it with requires_grad_(False)."
            )


def note_trained(model: nn.Module) -> None:
    """Remembers which modules this run has in training mode, for `refuse_modes_left_by_a_run`."""
    run = object()
    _TRAINED_IN.update((module, run) for module in model.modules() if module.training)


# Describing objects in the config


def describe(key: str, content: Any) -> Config:
    """Returns the config's description of an object: what must stay the same about it for a run to resume."""
    description: Config = {MARK: type(content).__qualname__}
    if key == "model":
        description["layers"] = hashlib.sha256(repr(_layers(content)).encode()).hexdigest()[:16]
    elif dataclasses.is_dataclass(content) and not key.startswith("data."):
        values = {
            field.name: getattr(content, field.name) for field in dataclasses.fields(content) if field.init
        }
        description |= {
            name: value for name, value in values.items() if type(value) in (bool, int, float, str)
        }
    if key.startswith("data.") and (tensors := _tensors_of(content)):
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        description["contents"] = digest.hexdigest()[:16]
    if key == "data.train":
        data = Datasets(train=content)
        data.check_settings()
        description["facts"] = data.facts()  # so that the config's model can be built without the data
    return description


def _layers(model: nn.Module) -> list[Any]:
    """Lists the modules and parameter shapes. Only torch's modules give settings; others' may change in training."""
    modules = [
        (
            name,
            type(module).__name__,
            module.extra_repr() if type(module).__module__.startswith("torch.nn") else "",
        )
        for name, module in model.named_modules()
    ]
    return [*modules, *((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())]


def _tensors_of(dataset: Any) -> list[Tensor]:
    """Returns those of a dataset's tensors that can be seen without running its code."""
    if isinstance(dataset, Subset):
        return [torch.as_tensor(dataset.indices), *_tensors_of(dataset.dataset)]
    found = tensors_in(dataset.tensors if isinstance(dataset, TensorDataset) else dataset)
    return [tensor for tensor in found if tensor.layout == torch.strided]
