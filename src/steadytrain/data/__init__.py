"""Sources of batches. `Datasets` takes any torch `Dataset`; the optional folders read text, tables and images."""

from typing import Any

from steadytrain.data.datasets import Datasets
from steadytrain.data.spirals import Spirals
from steadytrain.data.streams import IndexedStream
from steadytrain.errors import import_optional

__all__ = ["Datasets", "IndexedStream", "Spirals"]

_OF_TEXT = ("Dates", "Multi30k", "ParallelText", "PennTreebank", "Pydoc", "Shakespeare", "Text")


def __getattr__(name: str) -> Any:
    """Imports the optional classes of data/text/, which configs name as `steadytrain.data.Text` and so on."""
    if name not in _OF_TEXT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_optional("data.text", f"{__name__}.{name}"), name)
