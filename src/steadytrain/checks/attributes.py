"""Finds the state that lies outside users' objects, where no checkpoint looks: in their modules and their classes."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import steadytrain
from steadytrain.app.sources import imported_sources
from steadytrain.state.digests import digest


def global_values() -> dict[str, str]:
    """Returns the digest of each, by path."""
    names = {str(source.module) for source in imported_sources().values()} & sys.modules.keys()
    modules = [sys.modules[name] for name in names if name.partition(".")[0] != steadytrain.__name__]
    return {path: digest(value) for module in modules for path, value in _values_in(module, module.__name__)}


def _values_in(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and isinstance(owner, ModuleType) and value.__module__ == path:
            yield from _values_in(value, f"{path}.{name}")
        elif not (name.startswith("__") or callable(value)):
            yield f"{path}.{name}", value
