"""media.jsonl, with one line for each moment at which images, text or histograms were logged."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadytrain.boundary.media import from_plain
from steadytrain.contracts import Line
from steadytrain.files.limits import MEDIA_LINE_BYTES
from steadytrain.loggers.json_lines import JsonLines

_KEYS = ("axis", "step", "epoch", "time", "values")


def media_file(path: Path) -> JsonLines:
    return JsonLines(path, MEDIA_LINE_BYTES, lambda record: {key: record[key] for key in _KEYS})


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Their `values` are plain."""
    return iter(media_file(path))


def line_of(record: dict[str, Any]) -> Line:
    return Line(record["axis"], record["step"], record["epoch"], from_plain(record["values"]))
