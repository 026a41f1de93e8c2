"""Writes, reads and compares the lines of metrics.jsonl, of which there is one for each logged step or epoch."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Line, Logger, Values
from steadytrain.files.limits import LINE_BYTES
from steadytrain.loggers.events import EventFile
from steadytrain.loggers.json_lines import JsonLines
from steadytrain.loggers.media import line_of, media_file, read_records
from steadytrain.loggers.trackers import Trackers
from steadytrain.runs.folder import RunFolder

_INDEX_KEYS = ("axis", "step", "epoch")
# Tags with these prefixes measure the machine, so they differ between identical runs.
MEASURED = ("time/", "speed/", "memory/")


def metrics_file(path: Path) -> JsonLines:
    """Returns the metrics.jsonl at this path, to read or to append to."""
    return JsonLines(path, LINE_BYTES, _with_floats)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of a metrics.jsonl, with "nan" and "inf" as floats again."""
    return iter(metrics_file(path))


def _with_floats(line: Any) -> dict[str, Any]:
    return {key: value if key in _INDEX_KEYS else float(value) for key, value in line.items()}


def tags_of(line: dict[str, Any]) -> dict[str, float]:
    """Returns a line's values by tag, without its axis, step and epoch."""
    return {tag: value for tag, value in line.items() if tag not in _INDEX_KEYS}


def read_lines(folder: RunFolder) -> Iterator[Line]:
    """Yields a run's lines of scalars and of media, in the order of their steps."""
    media = map(line_of, read_records(folder.media))
    return heapq.merge(_scalar_lines(folder), media, key=lambda line: (line.step, line.axis == "epoch"))


def _scalar_lines(folder: RunFolder) -> Iterator[Any]:
    for line in read_metrics(folder.metrics):
        yield Line(line["axis"], line["step"], line["epoch"], tags_of(line))


class MetricsLog:
    """Writes each line to the folder, TensorBoard and the trackers, once `rewind` has opened the logs."""

    def __init__(self, folder: RunFolder, loggers: Mapping[str, Logger]) -> None:
        self._folder, self.trackers = folder, Trackers(loggers, folder, partial(read_lines, folder))
        self._scalars, self._media = metrics_file(folder.metrics), media_file(folder.media)
        self._events: EventFile | None = None
        self._listeners: list[Callable[[str, int, int, Values], None]] = []

    def listen(self, write: Callable[[str, int, int, Values], None]) -> None:
        """Has each line passed to `write`, whether or not the files are open. A rerun compares its lines this way."""
        self._listeners.append(write)

    def rewind(self, stands: Callable[[dict[str, Any]], bool], step: int) -> None:
        """Opens the logs, keeping only the lines that `stands` accepts. The trackers are rewound to `step`."""
        folder = self._folder
        folder.check_is_ours()
        self.close()
        # The folder has another path once it has been rescued.
        self._scalars, self._media = metrics_file(folder.metrics), media_file(folder.media)
        self._scalars.rewind(stands)
        self._media.rewind(stands)
        media = ((record["time"], line_of(record)) for record in read_records(folder.media))
        self._events = EventFile(folder, _scalar_lines(folder), media)
        self.trackers.rewind(step)

    def rescue(self) -> None:
        """Writes all lines so far into the run's folder again, after that folder was lost."""
        self._scalars.write_again(self._folder.metrics)
        self._media.write_again(self._folder.media)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        """Logs the values of a step or an epoch. `axis` is "step" or "epoch"."""
        for listener in self._listeners:
            listener(axis, step, epoch, values)
        if not self._events:
            return
        (scalars, media), index = apart(values), {"axis": axis, "step": step, "epoch": epoch}
        if scalars:
            self._scalars.append(index | scalars)
            self._events.write(axis, step, epoch, scalars)
        if media:
            self._media.append(index | {"time": time.time(), "values": to_plain(media)})
            self._events.write_media(Line(axis, step, epoch, media))
        self.trackers.write(axis, step, epoch, values)

    def sync(self) -> None:
        """Puts the lines so far on disk. Each save calls this: a checkpoint must not outlast earlier lines."""
        self._scalars.sync()
        self._media.sync()

    def close(self) -> None:
        """Closes the files. The trackers stay open until `trackers.close`, which needs the run's status."""
        self._scalars.close()
        self._media.close()
        if self._events:
            self._events.close()
        self._events = None


def differing(
    line: Mapping[str, Any], other: Mapping[str, Any], ignored: tuple[str, ...] = MEASURED
) -> list[str]:
    """Returns the tags of `line` whose values are missing from `other`, or differ there in any bit."""
    return [tag for tag in line if not tag.startswith(ignored) and _bits(line[tag]) != _bits(other.get(tag))]


def _bits(value: Any) -> Any:
    """Returns a form to compare in which NaN equals itself, and media are as JSON gives them back."""
    if isinstance(value, Mapping):
        return {key: _bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_bits(item) for item in value]
    return repr(float(value)) if isinstance(value, int | float) else value
