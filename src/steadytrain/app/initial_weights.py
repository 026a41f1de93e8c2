"""`init_from` and `init_skip`: where a new run's weights come from, and which of them it takes."""

import logging
import os
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain.app.components import Config
from steadytrain.app.weights import choose_checkpoint, naming_misfits, read_weights
from steadytrain.boundary import modes
from steadytrain.contracts import State
from steadytrain.errors import UsageError, import_extra, suggest
from steadytrain.runs import RunFolder

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """A run and one of its checkpoints, or a file."""

    path: Path
    run: RunFolder | None
    checkpoint: str | None = None


def find_origin(config: Config) -> Origin | None:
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
    """All must fit, but for what `skip` matches. Returns the checkpoint or the file."""
    checkpoint = origin.run and choose_checkpoint(origin.run, origin.checkpoint)
    weights = read_weights(checkpoint) if checkpoint else _read_file(origin.path, model)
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
    """A module's name matches all that is in it."""
    found: dict[str, None] = {}
    for pattern in patterns:
        matches = [one for one in names if fnmatchcase(one, pattern) or one.startswith(f"{pattern}.")]
        if not matches:
            raise UsageError(f"init_skip: '{pattern}' matches no weight. {suggest(pattern, set(names))}")
        found |= dict.fromkeys(matches)
    return found


def _check_fit(own: State, weights: State, lacking: Collection[str], origin: Origin) -> None:
    problems = [f"{name} is not among them" for name in lacking]
    trained = {name for name, one in own.items() if getattr(one, "requires_grad", False)}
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
        listed = "".join(f"\n  {one}" for one in problems)
        raise UsageError(
            f"The weights of init_from={origin.path} do not fit the model's settings:{listed}\n"
            "To go on without some of them, name those, as in 'init_skip=head.*'."
        )


def _read_file(path: Path, model: nn.Module) -> State:
    load: Any = partial(torch.load, map_location="cpu", weights_only=True)
    if path.suffix == ".safetensors":
        load = import_extra("safetensors.torch", "export", "A .safetensors file").load_file
    try:
        weights = load(path)
    except Exception as error:  # each library has its own
        is_unpickled = isinstance(error, pickle.UnpicklingError)
        cause = "it is damaged, or holds more than tensors" if is_unpickled else error
        raise UsageError(f"init_from: {path} cannot be read as weights: {cause}") from error
    for key in ("state_dict", "model_state_dict", "model"):  # as other trainers wrap them
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    if not (isinstance(weights, dict) and weights and all(isinstance(name, str) for name in weights)):
        raise UsageError(f"init_from: {path} holds no state_dict.")
    own_names = model.state_dict().keys()
    for prefix in ("module.", "_orig_mod.", "model."):  # of DDP, torch.compile and Lightning
        if all(name.startswith(prefix) and name not in own_names for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    return weights if weights.keys() & own_names else _within_its_part(weights, model)


def _within_its_part(weights: State, model: nn.Module) -> State:
    """A backbone's own file has none of the model's names."""
    parts = [name for name, part in model.named_children() if part.state_dict().keys() & weights.keys()]
    return {f"{parts[0]}.{name}": value for name, value in weights.items()} if len(parts) == 1 else weights
