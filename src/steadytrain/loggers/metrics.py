"""metrics.jsonl, with one line per logged step or epoch, and all that mirrors it."""

import heapq
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Line, Logger, Values
from steadytrain.files import replacing, to_json, writing
from steadytrain.limits import LINE_BYTES
from steadytrain.loggers.events import EventFile
from steadytrain.loggers.json_lines import read_json_lines
from steadytrain.loggers.media import line_of, read_records
from steadytrain.loggers.trackers import Trackers
from steadytrain.runs.folder import RunFolder

_INDEX_KEYS = ("axis", "step", "epoch")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines, with "nan" and "inf" as floats again."""
    return read_json_lines(path, LINE_BYTES, _with_floats)


def _with_floats(line: Any) -> dict[str, Any]:
    return {key: value if key in _INDEX_KEYS else float(value) for key, value in line.items()}


def tags_of(line: dict[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in line.items() if tag not in _INDEX_KEYS}


def read_lines(folder: RunFolder) -> Iterator[Line]:
    """The scalars and the media, in the order of their steps."""
    media = map(line_of, read_records(folder.media))
    return heapq.merge(_scalar_lines(folder), media, key=lambda line: (line.step, line.axis == "epoch"))


def _scalar_lines(folder: RunFolder) -> Iterator[Any]:
    for one in read_metrics(folder.metrics):
        yield Line(one["axis"], one["step"], one["epoch"], tags_of(one))


class MetricsLog:
    """Writes each line to the folder, to TensorBoard and to the trackers. It writes nothing until `rewind` opens it."""

    def __init__(self, folder: RunFolder, loggers: Mapping[str, Logger]) -> None:
        self._folder, self.trackers = folder, Trackers(loggers, folder, partial(read_lines, folder))
        self._files: dict[str, BinaryIO] = {}  # by name
        self._events: EventFile | None = None

    def rewind(self, stands: Callable[[dict[str, Any]], bool], step: int) -> None:
        """Keeps only the lines that stand, which are those up to that step."""
        self.close()
        folder = self._folder
        for path, read in (folder.metrics, read_metrics), (folder.media, read_records):
            with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
                file.writelines(to_json(line) + "\n" for line in read(path) if stands(line))
            with writing(path):
                self._files[path.name] = path.open("a+b")
        media = ((record["time"], line_of(record)) for record in read_records(folder.media))
        self._events = EventFile(folder, _scalar_lines(folder), media)
        self.trackers.rewind(step)

    def rescue(self) -> None:
        """Writes the lines so far to the folder again. The open files have them, even if they were deleted."""
        for name, file in self._files.items():
            with replacing(self._folder.path / name) as temporary, temporary.open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        if not self._events:
            return
        (scalars, media), index = apart(values), {"axis": axis, "step": step, "epoch": epoch}
        if scalars:
            self._append(self._folder.metrics, index | scalars)
            self._events.write(axis, step, epoch, scalars)
        if media:
            self._append(self._folder.media, index | {"time": time.time(), "values": to_plain(media)})
            self._events.write_media(Line(axis, step, epoch, media))
        self.trackers.write(axis, step, epoch, values)

    def _append(self, path: Path, line: dict[str, Any]) -> None:
        file = self._files[path.name]
        with writing(path):
            file.write(to_json(line).encode() + b"\n")
            file.flush()

    def sync(self) -> None:
        """A checkpoint must not outlast the lines before it."""
        for file in list(self._files.values()):
            with writing(file.name):
                os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a failed write has been reported already
                file.close()
        if self._events:
            self._events.close()
        self._files, self._events = {}, None
