"""Loads a new run's first weights from the run or file that `init_from` names, except for those in `init_skip`."""

import logging
import os
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain.config.components import Config
from steadytrain.contracts import State
from steadytrain.errors import UsageError, import_extra, suggest
from steadytrain.runs import RunFolder
from steadytrain.runs.best import choose_checkpoint, naming_misfits, read_weights
from steadytrain.state import modes

log = logging.getLogger(__name__)

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # the keys under which trainers keep the weights
_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_parameter")


class Origin(NamedTuple):
    """Where `init_from` points: a file, or a run and perhaps one of its checkpoints."""

    path: Path
    run: RunFolder | None
    checkpoint: str | None = None


def find_origin(config: Config) -> Origin | None:
    """Returns what `init_from` names (a file, RUN, RUN@CHECKPOINT or a checkpoint's folder), or None if unset."""
    if not (given := config.get("init_from")):
        if config.get("init_skip"):
            raise UsageError("init_skip would have no effect without init_from.")
        return None
    given = re.sub(r"/checkpoints/step_0*(\d+)(/|/shared\.pt)?$", r"@\1", given)
    if os.path.isfile(given):
        return Origin(Path(given), None)
    at = None if os.path.exists(given) else re.fullmatch(r"(.+)@(\w+)", given)
    path = Path(at[1] if at else given)
    if not path.exists():
        raise UsageError(f"init_from: {path} is not a run folder or a file: it does not exist.")
    return Origin(path, RunFolder.existing(path, bool(config.get("trust"))), at[2] if at else None)


def load_initial(model: nn.Module, origin: Origin, skip: str | Sequence[str] | None) -> Path:
    """Loads the origin's weights into the model, and returns the path of the checkpoint or file.

    Every weight must fit in name and shape, except for those that a `skip` pattern matches.
    """
    checkpoint = origin.run and choose_checkpoint(origin.run, origin.checkpoint)
    weights = read_weights(checkpoint) if checkpoint else read_foreign_weights(origin.path, model)
    with modes.as_saved(model):
        own = model.state_dict(keep_vars=True)
        skipped = _matching([skip] if isinstance(skip, str) else skip or (), [*own, *weights])
        for name in weights.keys() & skipped:
            del weights[name]
        # A tied weight is loaded by any of its names.
        loaded = {id(own[name]) for name in own.keys() & weights.keys()}
        fresh = [name for name, value in own.items() if id(value) not in loaded]
        _check_fit(own, weights, [name for name in fresh if name not in skipped], origin)
        with naming_misfits(f"init_from={origin.path}"):
            model.load_state_dict(weights, strict=False)
    log.info("Starting from the weights of %s", checkpoint.path if checkpoint else origin.path)
    unused = [name for name in skipped if name not in own]
    for what, names in ("Not loaded, and so new", fresh), ("Not loaded, and not in this model", unused):
        if names:
            log.info("%s: %s", what, ", ".join(names))
    if tied := [name for name in skipped if name in own and name not in fresh]:
        log.warning(
            "init_skip matches %s, which is loaded all the same: it is tied to another name.", ", ".join(tied)
        )
    return checkpoint.path if checkpoint else origin.path


def _matching(patterns: Sequence[str], names: Sequence[str]) -> dict[str, None]:
    """Returns the names that the patterns match, in order. A module's name matches every weight in that module."""
    found: dict[str, None] = {}
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
        if not matches:
            raise UsageError(f"init_skip: '{pattern}' matches no weight. {suggest(pattern, set(names))}")
        found |= dict.fromkeys(matches)
    return found


def _check_fit(own: State, weights: State, lacking: Collection[str], origin: Origin) -> None:
    problems = [f"{name} is not among them" for name in lacking]
    trained = {name for name, value in own.items() if getattr(value, "requires_grad", False)}
    for name, value in weights.items():
        if name not in own:
            problems.append(f"{name} is not in the model")
        elif isinstance(value, Tensor) and value.shape != getattr(own[name], "shape", value.shape):
            problems.append(
                f"size mismatch: {name} is {tuple(value.shape)}, and the model's is {tuple(own[name].shape)}"
            )
        elif isinstance(value, Tensor) and name in trained and value.isnan().any():
            problems.append(f"{name} holds NaN")
    if problems:
        if len(problems) > 12:
            problems[12:] = [f"and {len(problems) - 12} more"]
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise UsageError(
            f"The weights of init_from={origin.path} do not fit the model's settings:{listed}\n"
            "To go on without some of them, name those, as in 'init_skip=head.*'."
        )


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
    """Reads a .safetensors or PyTorch file without running its code, and returns the weights by the model's names."""
    if path.suffix == ".safetensors":
        load = import_extra("safetensors.torch", "export", "A .safetensors file").load_file
    else:
        load = _load
    try:
        weights = load(path)
    except Exception as error:  # Each library raises its own kinds.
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
        isinstance(value, _Ignored) for value in getattr(weights, "values", list)()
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
    """Removes or adds a prefix so that the weights have the model's names.

    The file may be of a module around the model, as with DDP or Lightning, or of one of the model's parts.
    """
    own = model.state_dict()
    if weights.keys() & own.keys():
        return weights
    starts = ((name, at + 1) for name in weights for at, letter in enumerate(name) if letter == ".")
    fitting = Counter(name[:at] for name, at in starts if _fits(weights[name], own.get(name[at:])))
    if fitting:
        prefix, *equals = (start for start, count in fitting.items() if count == max(fitting.values()))
        if equals:
            raise UsageError(
                f"init_from: both {prefix}* and {equals[0]}* fit the model. Save the state_dict() of the one you mean."
            )
        return {
            name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)
        }
    parts = [name for name, part in model.named_children() if part.state_dict().keys() & weights.keys()]
    return {f"{parts[0]}.{name}": value for name, value in weights.items()} if len(parts) == 1 else weights


def _fits(value: Any, own: Any) -> bool:
    return own is not None and (not isinstance(own, Tensor) or getattr(value, "shape", None) == own.shape)
