"""Reads media.jsonl, which has one line for each moment at which images, text or histograms were logged."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadytrain.boundary.media import from_plain
from steadytrain.contracts import Line
from steadytrain.files.limits import MEDIA_LINE_BYTES
from steadytrain.loggers.json_lines import JsonLines

_KEYS = ("axis", "step", "epoch", "time", "values")


def media_file(path: Path) -> JsonLines:
    """Returns the media.jsonl at this path, to read or to append to."""
    return JsonLines(path, MEDIA_LINE_BYTES, lambda record: {key: record[key] for key in _KEYS})


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the records of a media.jsonl, with their `values` still as JSON. `line_of` decodes those."""
    return iter(media_file(path))


def line_of(record: dict[str, Any]) -> Line:
    """Returns a record of media.jsonl as a `Line` of `Image`, `Text` and `Histogram` objects."""
    return Line(record["axis"], record["step"], record["epoch"], from_plain(record["values"]))
