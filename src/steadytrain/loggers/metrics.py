"""Writes, reads and compares the lines of metrics.jsonl, of which there is one for each logged step or epoch."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Line, Logger, Values
from steadytrain.loggers.events import EventFile
from steadytrain.loggers.inspected import Inspected
from steadytrain.loggers.json_lines import INDEX_KEYS, metrics_file
from steadytrain.loggers.media import line_of, media_file, read_records
from steadytrain.loggers.trackers import Trackers
from steadytrain.runs.folder import RunFolder

# Tags with these prefixes measure the machine, so they differ between identical runs.
MEASURED = ("time/", "speed/", "memory/")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of a metrics.jsonl, with "nan" and "inf" as floats again."""
    return iter(metrics_file(path))


def tags_of(line: dict[str, Any]) -> dict[str, float]:
    """Returns a line's values by tag, without its axis, step and epoch."""
    return {tag: value for tag, value in line.items() if tag not in INDEX_KEYS}


def read_lines(folder: RunFolder) -> Iterator[Line]:
    """Yields a run's lines of scalars and of media, in the order of their steps."""
    media = map(line_of, read_records(folder.media))
    return heapq.merge(
        _scalar_lines(read_metrics(folder.metrics)), media, key=lambda line: (line.step, line.axis == "epoch")
    )


def _scalar_lines(lines: Iterable[dict[str, Any]]) -> Iterator[Any]:
    return (Line(line["axis"], line["step"], line["epoch"], tags_of(line)) for line in lines)


def all_metrics(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """Yields the lines of metrics.jsonl, and among them those that `inspect` has added."""
    return heapq.merge(read_metrics(folder.metrics), Inspected(folder).scalars, key=itemgetter("step"))


def all_media(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """Yields the records of media.jsonl, and among them those that `inspect` has added."""
    return heapq.merge(read_records(folder.media), Inspected(folder).media, key=itemgetter("step"))


def rewrite_events(folder: RunFolder) -> EventFile:
    """Writes the run's TensorBoard file anew from its logs, and returns it open."""
    media = ((record["time"], line_of(record)) for record in all_media(folder))
    return EventFile(folder, _scalar_lines(all_metrics(folder)), media)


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
        Inspected(folder).rewind(stands)
        self._events = rewrite_events(folder)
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
