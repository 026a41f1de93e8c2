"""A run leaves a caller's model in eval mode. This tells that apart from the modes that its owner has chosen."""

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

_FIRST_MODES: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# By module, a token of the latest run that has had it in train mode.
_TRAINED_IN: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


def renew_modes(model: nn.Module) -> None:
    """A run leaves the whole model in eval mode, which hides the parts that its owner had put in it."""
    if model.training or model not in _FIRST_MODES:
        resting = modes.left_in_eval(model)
        _FIRST_MODES[model] = {name for name, one in model.named_modules() if one in resting}
    modes.start_training(model, {one for name, one in model.named_modules() if name in _FIRST_MODES[model]})


def refuse_modes_left_by_a_run(model: nn.Module) -> None:
    """A part of an earlier run's model is in eval mode whether its owner wants that or not, so they must say."""
    resting = modes.left_in_eval(model)
    awake = {_TRAINED_IN.get(one) for one in model.modules() if one.training}
    unclear = {
        name: one
        for name, one in model.named_modules(prefix="model")
        if one in resting
        and _TRAINED_IN.get(one) not in {None, *awake}
        and any(p.requires_grad for p in one.parameters())
    }
    if unclear:
        before = modes.in_eval(model)
        model.train()  # which its class may have overridden, to say just that
        names = [name for name, one in unclear.items() if one.training]
        modes.set_modes(model, before)
        if names:
            raise UsageError(
                f"{names[0]} is in eval mode, as an earlier run has left it. To train it with its dropout and batch "
                "norm, call model.train() first. To keep it as it is, freeze it with requires_grad_(False)."
            )


def note_trained(model: nn.Module) -> None:
    run = object()
    _TRAINED_IN.update((one, run) for one in model.modules() if one.training)


# By the id of each task, update or policy that has served in a run, and is still alive.
_FIRST_STATES: dict[int, State] = {}


def by_key(*, policies: Any = None, valid_sets: Any = None, **objects: Any) -> dict[str, Any]:
    """From the keywords of `fit` and `load`."""
    if not isinstance(valid_sets, Mapping | None):
        raise UsageError("valid_sets must be a dict of datasets, by name.")
    datasets = {split: objects.pop(split, None) for split in ("train", "valid", "test", "held_out")}
    datasets |= {f"valid_sets.{name}": one for name, one in (valid_sets or {}).items()}
    objects |= {f"data.{key}": _dataset(key, one) for key, one in datasets.items()}
    named = policies if isinstance(policies, Mapping) else _named(policies or ())
    objects |= {f"policy.{name}": one for name, one in named.items()}
    objects = {key: one for key, one in objects.items() if one is not None}
    for key, one in objects.items():
        _check_kind(key.partition(".")[0], one)
    return objects


def _check_kind(key: str, given: Any) -> None:
    if key != "data" and not isinstance(given, kind := COMPONENTS[key].classes[0]):
        hint = (
            f' To choose one of conf/, pass the override "{key}={given}".' if isinstance(given, str) else ""
        )
        raise UsageError(f"{key} must be an instance of {kind.__name__}, not {given!r}.{hint}")


def _dataset(key: str, given: Any) -> Any:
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
        and all(isinstance(one, Tensor | np.ndarray) for one in given)
    ):
        shapes = {one.shape for one in given}
        if isinstance(given, list) and (len(shapes) == 1 or len({shape[:1] for shape in shapes}) > 1):
            return given  # samples, not columns
        if len(lengths := {len(one) for one in given}) > 1:
            raise UsageError(
                f"{key}: the tensors must have one row for each sample, not {sorted(lengths)} rows."
            )
        return TensorDataset(*map(torch.as_tensor, given))
    return given


def _named(policies: Any) -> dict[str, Any]:
    """By class, as conf/policy/ names ours: `EarlyStop` is policy.early_stop."""
    named: dict[str, Any] = {}
    for policy in policies if isinstance(policies, Iterable) else [policies]:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(policy).__name__).lower()
        if name in named:
            raise UsageError(f"Two policies would be named '{name}'. Pass them as a dict, by name.")
        named[name] = policy
    return named


def renew(content: Any) -> None:
    """Takes back what an earlier run taught it, which stayed in it for the caller to read."""
    if isinstance(content, nn.Module):
        renew_modes(content)
    if not isinstance(content, nn.Module) or isinstance(content, Task):  # a model's go with its weights
        take_back(content)
    if not isinstance(content, Task | Update | Policy):
        return
    if id(content) in _FIRST_STATES:
        content.load_state_dict(copied(_FIRST_STATES[id(content)]))
    else:
        _FIRST_STATES[id(content)] = copied(content.state_dict(), f"{type(content).__name__}.state_dict()")
        weakref.finalize(content, _FIRST_STATES.pop, id(content))


def describe(key: str, content: Any) -> Config:
    """What must stay the same for a run to go on."""
    description: Config = {MARK: type(content).__qualname__}
    if key == "model":
        description["layers"] = hashlib.sha256(repr(_layers(content)).encode()).hexdigest()[:16]
    elif dataclasses.is_dataclass(content) and not key.startswith("data."):
        values = {one.name: getattr(content, one.name) for one in dataclasses.fields(content) if one.init}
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
    """With the settings of torch's own modules; another's text may show what changes in training."""
    modules = [
        (name, type(one).__name__, one.extra_repr() if type(one).__module__.startswith("torch.nn") else "")
        for name, one in model.named_modules()
    ]
    return [*modules, *((name, tuple(one.shape)) for name, one in model.named_parameters())]


def _tensors_of(dataset: Any) -> list[Tensor]:
    """Those that can be seen without running the dataset's code."""
    if isinstance(dataset, Subset):
        return [torch.as_tensor(dataset.indices), *_tensors_of(dataset.dataset)]
    found = tensors_in(dataset.tensors if isinstance(dataset, TensorDataset) else dataset)
    return [tensor for tensor in found if tensor.layout == torch.strided]
