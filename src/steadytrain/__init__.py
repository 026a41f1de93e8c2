"""A Hydra-composed PyTorch research template whose runs resume bit for bit."""

from typing import Any

from steadytrain.config.resolvers import register_resolvers
from steadytrain.errors import import_optional

__version__ = "0.1.0"

register_resolvers()  # for `hydra.compose` in a notebook


def __getattr__(name: str) -> Any:
    """Gives `fit`, `load`, `Run` and `results`. They are imported at their first use, since they need torch."""
    if name == "results":
        return import_optional("report.records", f"{__name__}.{name}").results
    if name not in ("Run", "fit", "load"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_optional("notebook.api", f"{__name__}.{name}"), name)
