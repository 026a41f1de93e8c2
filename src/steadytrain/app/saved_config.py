"""A run's config.yaml: reading it without running a stranger's code, and comparing it with a new one."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain import contracts
from steadytrain.app.checking import Config
from steadytrain.engine import Parallel, Trainer
from steadytrain.errors import UsageError
from steadytrain.runs import Checkpoints

# They say what to do with a run, and are no part of it.
INVOCATION_KEYS = ("run_dir", "resume", "replay", "trust")
_MAY_CHANGE = (
    "trainer.*",
    "checkpoint.*",
    "optimizer.*",
    "scheduler.*",
    "policy.*",
    "parallel.*",
    "task.*",
    "metrics.*",
    "model.*dropout*",
    "model.alpha",
    "model.beta",
    "data.path",
    "data.url",
    "data.num_workers",
    "data.eval_batch_size",
)
_MAY_NOT = ("optimizer._target_", "scheduler._target_", "scheduler.build.*", "task._target_")
_COMPONENT_CLASSES = (
    torch.nn.Module,
    torch.utils.data.Dataset,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    contracts.Data,
    contracts.Task,
    contracts.Scheduler,
    contracts.Policy,
    Parallel,
    Trainer,
    Checkpoints,
)
_NAMES_CODE = ("_target_", "function", "collate", "loss")


def read_config(path: Path) -> Config:
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or "trainer" not in config:
        raise UsageError(f"{path} is not a run's config.")
    return config


def leaves(node: Any, prefix: str = "", into_lists: bool = False) -> Iterator[tuple[str, Any]]:
    if into_lists and isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from leaves(child, f"{prefix}{name}.", into_lists)
    else:
        yield prefix[:-1], node


def differences(saved: Config, new: Config) -> dict[str, dict[str, Any]]:
    before, after = dict(leaves(saved)), dict(leaves(new))
    keys = [key for key in {**before, **after} if key not in INVOCATION_KEYS]
    return {
        key: {"from": before.get(key), "to": after.get(key)}
        for key in keys
        if before.get(key) != after.get(key)
    }


def describe(changes: Mapping[str, Mapping[str, Any]], limit: int = 6) -> str:
    shown = [f"{key}: {change['from']} -> {change['to']}" for key, change in changes.items()]
    return "; ".join(shown[:limit]) + (f"; and {len(shown) - limit} more" if len(shown) > limit else "")


def check_resumable(changes: Mapping[str, Mapping[str, Any]]) -> None:
    def matches(key: str, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    refused = {
        key: change
        for key, change in changes.items()
        if matches(key, _MAY_NOT) or not matches(key, _MAY_CHANGE)
    }
    if refused:
        raise UsageError(
            f"A resume cannot change {describe(refused)}.\nTo start a new run from this one's weights, use init_from=RUN."
        )


def first_untrusted(config: Config, folder: Path) -> str | None:
    """The first setting that would run code other than a component class's."""
    for key in config.keys() & {"hydra", "defaults"}:
        return key
    for key, value in leaves(config, into_lists=True):
        if key in INVOCATION_KEYS or not isinstance(value, str):
            continue
        # A saved config is resolved. An interpolation could build a `_target_` that is not seen here.
        if "${" in value or (_names_code(key) and not _is_harmless(key, value, folder)):
            return f"{key}={value}"
    return None


def _names_code(key: str) -> bool:
    parts = key.split(".")
    # A metric's maps are keyed by argument names, and hold fields.
    is_field = parts[0] == "metrics" and len(parts) == 4 and parts[2] in ("batch", "output")
    return parts[-1] == "_target_" or (parts[-1] in _NAMES_CODE and parts[0] != "model" and not is_field)


def _is_harmless(key: str, path: str, folder: Path) -> bool:
    parts = path.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    if parts[0] in sys.stdlib_module_names:
        return parts[0] == "math" and len(parts) == 2
    # Importing is enough to run code, so nothing may be imported from the folder itself.
    places = (
        Path(entry, *parts[:depth]).resolve() for entry in sys.path for depth in range(1, len(parts) + 1)
    )
    if any(place.is_relative_to(folder.resolve()) for place in places):
        return False
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{key}: cannot import '{path}' ({error}). Run this where the run's own code imports."
        ) from error
    return inspect.isclass(target) and issubclass(target, _COMPONENT_CLASSES)


def read_trusted(path: Path, folder: Path, trust: bool, flag: str) -> Config:
    config = read_config(path)
    if not trust and (setting := first_untrusted(config, folder)):
        raise UsageError(
            f"{path} names code that is not a model, dataset, task, optimizer, scheduler or policy class: "
            f"{setting}\nIf you trust whoever made this run, add {flag}."
        )
    return config
