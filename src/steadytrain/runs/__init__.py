"""The run folder: its status, its code, its checkpoints, and which of them is best."""

import importlib
from typing import TYPE_CHECKING, Any

from steadytrain.runs.folder import RunFolder

if TYPE_CHECKING:
    from steadytrain.runs.checkpoints import Checkpoints
    from steadytrain.runs.watching import new_checkpoints

__all__ = ["Checkpoints", "RunFolder", "new_checkpoints"]

_NEEDING_TORCH = {"Checkpoints": "checkpoints", "new_checkpoints": "watching"}


def __getattr__(name: str) -> Any:
    """Imports the names that need torch on first use, so that `steadytrain runs` starts quickly."""
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}"), name)
