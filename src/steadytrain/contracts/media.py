"""What can be logged besides numbers. Each goes wherever a scalar goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Image:
    """A tensor or an array, of floats from 0 to 1 or of bytes, or a Pillow image. A batch becomes a grid."""

    # (height, width), with channels before or after; a logger gets (height, width, channels) bytes
    pixels: Any


@dataclass(frozen=True)
class Text:
    """It is shown as it is, never as markup."""

    text: str


@dataclass(frozen=True, eq=False)
class Histogram:
    """Of any tensor, array or list of numbers. With `edges`, as a logger gets it, `values` are the bins' counts."""

    values: Any
    edges: Any = None


Media = Image | Text | Histogram
Values = Mapping[str, float | Media]  # by tag
