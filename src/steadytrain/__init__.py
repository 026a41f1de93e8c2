"""A Hydra-composed PyTorch research template whose runs resume bit for bit."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from steadytrain._aliases import AliasFinder
from steadytrain.app.resolvers import register_resolvers as _register_resolvers

if TYPE_CHECKING:
    from steadytrain.api import Run, fit, load

__all__ = ["Run", "fit", "load"]
__version__ = "0.1.0"

sys.meta_path.append(AliasFinder())
_register_resolvers()  # for `hydra.compose` in a notebook


def __getattr__(name: str) -> Any:
    """Only these need torch, so it is imported at their first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api"), name)
