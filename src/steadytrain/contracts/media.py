"""Images, text and histograms, which can be logged wherever a scalar can."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Image:
    """An image to log: a Pillow image, or a tensor or array of bytes or floats in [0, 1]. A batch becomes a grid."""

    # (height, width), with channels before or after; a logger gets (height, width, channels) bytes
    pixels: Any


@dataclass(frozen=True)
class Text:
    """A text to log. It is shown verbatim, never as markup."""

    text: str


@dataclass(frozen=True, eq=False)
class Histogram:
    """A histogram of any tensor, array or list of numbers. With `edges`, as loggers get it, `values` are counts."""

    values: Any
    edges: Any = None


Media = Image | Text | Histogram
Values = Mapping[str, float | Media]  # by tag
