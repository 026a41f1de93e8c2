"""Reads the weights in a file that another trainer has written, and runs none of the code that it names."""

import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import State
from steadytrain.errors import UsageError, import_extra

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # the keys under which trainers keep the weights
_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_parameter")


class _Ignored:
    """Stands in for each object beside the weights, such as the settings in a Lightning checkpoint."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _Unpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _REBUILDERS:
            rebuild = super().find_class(module, name)
            return lambda *arguments: rebuild(*arguments)  # a pickle could set attributes on torch's own
        return type("Ignored", (_Ignored,), {})


def read_foreign_weights(path: Path, model: nn.Module) -> State:
    """Returns them under the model's names."""
    if path.suffix == ".safetensors":
        load = import_extra("safetensors.torch", "export", "A .safetensors file").load_file
    else:
        load = _load
    try:
        weights = load(path)
    except Exception as error:  # each library has its own
        cause = (
            "it is damaged, or holds more than tensors"
            if isinstance(error, pickle.UnpicklingError)
            else error
        )
        raise UsageError(f"init_from: {path} cannot be read as weights: {cause}") from error
    for key in _WRAPPERS:
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    if isinstance(weights, _Ignored) or any(
        isinstance(one, _Ignored) for one in getattr(weights, "values", list)()
    ):
        raise UsageError(
            f"init_from: {path} holds more than tensors. Save the model's state_dict(), not the model."
        )
    if not (isinstance(weights, dict) and weights and all(isinstance(name, str) for name in weights)):
        raise UsageError(f"init_from: {path} holds no state_dict.")
    return _renamed(weights, model)


def _load(path: Path) -> Any:
    if zipfile.is_zipfile(path) and torch.serialization.get_unsafe_globals_in_checkpoint(path):
        restricted = SimpleNamespace(Unpickler=_Unpickler, __name__=__name__)
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=restricted)
    return torch.load(path, map_location="cpu", weights_only=True)


def _renamed(weights: State, model: nn.Module) -> State:
    """The file may be of a module around the model, as with DDP or Lightning, or of one of the model's parts."""
    own = model.state_dict()
    if weights.keys() & own.keys():
        return weights
    starts = ((name, at + 1) for name in weights for at, letter in enumerate(name) if letter == ".")
    fitting = Counter(name[:at] for name, at in starts if _fits(weights[name], own.get(name[at:])))
    if fitting:
        prefix, *equals = (one for one, count in fitting.items() if count == max(fitting.values()))
        if equals:
            raise UsageError(
                f"init_from: both {prefix}* and {equals[0]}* fit the model. Save the state_dict() of the one you mean."
            )
        return {name.removeprefix(prefix): one for name, one in weights.items() if name.startswith(prefix)}
    parts = [name for name, part in model.named_children() if part.state_dict().keys() & weights.keys()]
    return {f"{parts[0]}.{name}": value for name, value in weights.items()} if len(parts) == 1 else weights


def _fits(value: Any, own: Any) -> bool:
    return own is not None and (not isinstance(own, Tensor) or getattr(value, "shape", None) == own.shape)
