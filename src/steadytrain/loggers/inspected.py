"""The values that `steadytrain inspect` has added to a run. They lie in inspected/, in the form of the run's logs."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Line
from steadytrain.loggers.json_lines import Record, metrics_file
from steadytrain.loggers.media import media_file
from steadytrain.runs.folder import RunFolder


class Inspected:
    """A run's inspected/metrics.jsonl and inspected/media.jsonl, which may not be there."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.inspected
        self.scalars = metrics_file(self._path / folder.metrics.name)
        self.media = media_file(self._path / folder.media.name)

    def open(self, stands: Callable[[Record], bool] = bool) -> None:
        """Keeps the lines that `stands` accepts, and opens the files for `append`."""
        self.scalars.rewind(stands)
        self.media.rewind(stands)

    def append(self, line: Line) -> None:
        """Adds a line's scalars and media."""
        (scalars, media), index = (
            apart(line.values),
            {"axis": line.axis, "step": line.step, "epoch": line.epoch},
        )
        if scalars:
            self.scalars.append(index | scalars)
        if media:
            self.media.append(index | {"time": time.time(), "values": to_plain(media)})

    def close(self) -> None:
        """Closes the files."""
        self.scalars.close()
        self.media.close()

    def rewind(self, stands: Callable[[Record], bool]) -> None:
        """Drops the lines of steps that the run has taken back."""
        if self._path.exists():
            self.open(stands)
            self.close()

    def take_in(self, other: "Inspected", is_wanted: Callable[[Record], bool]) -> None:
        """Merges the wanted lines of another folder into these. A value that is here already is replaced."""
        self.scalars.replace(_merged(self.scalars, filter(is_wanted, other.scalars)))
        self.media.replace(_merged(self.media, filter(is_wanted, other.media)))


def _merged(old: Iterable[Record], new: Iterable[Record]) -> list[Record]:
    lines: dict[Any, Record] = {}
    for line in (*old, *new):
        # A step's validation has a line of its own, which a resume may take back alone.
        is_validation = any(tag.startswith("val") for tag in line.get("values", line))
        earlier = lines.get(
            place := (line["step"], line["axis"] == "epoch", line["axis"] == "step" and is_validation), {}
        )
        lines[place] = (
            earlier | line | ({"values": earlier["values"] | line["values"]} if "values" in earlier else {})
        )
    return [lines[place] for place in sorted(lines)]
