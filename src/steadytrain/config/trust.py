"""Reads a run's config without running a stranger's code."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadytrain.config.components import COMPONENTS, Config
from steadytrain.config.resolvers import PRETRAINED
from steadytrain.config.saved import read_config
from steadytrain.errors import UsageError, refuse_if_deleted
from steadytrain.runs import RunFolder

_CLASSES = tuple(kind for component in COMPONENTS.values() for kind in component.classes)
_TORCH_CLASSES = tuple(kind for kind in _CLASSES if kind.__module__.startswith("torch."))
# The settings from which our classes import a function.
_FUNCTION_KEYS = ("function", "collate", "loss")


def read_trusted(path: Path, folder: Path, trust: bool, flag: str) -> Config:
    """Reads a run's config, and refuses it as `check_trusted` does."""
    config = read_config(path)
    check_trusted(config, path, folder, trust, flag)
    return config


def check_trusted(config: Config, path: Path, folder: Path, trust: bool, flag: str) -> None:
    """Refuses a config that names untrusted code, unless `trust`. `flag` is how the user would grant that trust."""
    if not trust and (setting := first_untrusted(config, folder)):
        raise UsageError(
            f"{path} names code that is not a model, dataset, task, optimizer, scheduler or policy class: "
            f"{setting}\nThat is not known as your own choice. If you trust whoever made this run, add {flag}."
        )


def first_untrusted(config: Config, folder: Path) -> str | None:
    """Returns the first setting that would run code other than a component class, unless the user chose it."""
    if composing := config.keys() & {"hydra", "defaults"}:
        return min(composing)
    owner = RunFolder(folder).owner
    return next(
        (setting for setting in untrusted_settings(config, folder) if not owner.vouches_for(setting)), None
    )


def code_settings(node: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields each setting that `first_untrusted` could object to, as the same `key=value` text."""
    for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(value, Mapping | list):
            yield from code_settings(value, (*keys, str(name)))
        elif name in ("_target_", *_FUNCTION_KEYS) or "${" in str(value):
            yield f"{'.'.join((*keys, str(name)))}={value}"


def untrusted_settings(node: Any, folder: Path, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields `key=value` for each setting that would run code other than a component class."""
    children = node if isinstance(node, Mapping) else dict(enumerate(node))
    owner = _component(".".join(keys), str(children["_target_"]), folder) if "_target_" in children else None
    if "_target_" in children and owner is None and (keys, children["_target_"]) != (("model",), PRETRAINED):
        yield f"{'.'.join(keys)}._target_={children['_target_']}"
    # To a model or dataset, "loss" is an argument like any other; in a metric's maps, it names one.
    are_fields = len(keys) == 3 and keys[0] == "metrics" and keys[2] in ("batch", "output")
    imports = not (are_fields or (owner and issubclass(owner, _TORCH_CLASSES)))
    for name, value in children.items():
        if isinstance(value, Mapping | list):
            yield from untrusted_settings(value, folder, (*keys, str(name)))
            continue
        module, _, function = str(value).partition(".")
        harmless = value is None or (module == "math" and function.isalnum())
        # A saved config is resolved. An interpolation could build a `_target_` that is not seen here.
        if "${" in str(value) or (imports and name in _FUNCTION_KEYS and not harmless):
            yield f"{'.'.join((*keys, str(name)))}={value}"


def _may_import_from(folder: Path, parts: list[str]) -> bool:
    """Returns whether importing the dotted path in `parts` could load a file from within `folder`."""
    inside = os.path.join(os.path.realpath(folder), "")
    for entry in sys.path:
        for depth in range(1, len(parts) + 1):
            place = os.path.realpath(os.path.join(entry, *parts[:depth]))
            if os.path.join(place, "").startswith(inside):
                return True
            if not os.path.isdir(place):  # so nothing lies below it
                break
    return False


def _component(key: str, path: str, folder: Path) -> type | None:
    """Imports and returns the component class at a dotted path. Returns None for anything else, or an unsafe path."""
    parts = path.split(".")
    if parts[0] in sys.stdlib_module_names or not all(
        part.isidentifier() and part[:2] != "__" for part in parts
    ):
        return None
    # Importing is enough to run code, so nothing may be imported from the folder itself.
    if _may_import_from(folder, parts):
        return None
    refuse_if_deleted(path, f"{key}._target_={path}")
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{key}: cannot import '{path}' ({error}). Run this where the run's own code imports."
        ) from error
    return target if inspect.isclass(target) and issubclass(target, _CLASSES) else None
