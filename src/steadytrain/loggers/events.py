"""Writes TensorBoard's event files directly, since `SummaryWriter`'s thread may lose the last lines at a kill."""

import io
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, starmap
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from steadytrain.boundary.media import png
from steadytrain.contracts import Histogram, Image, Line, Scalars, Text
from steadytrain.files.io import replacing, writing
from steadytrain.runs.folder import RunFolder


def record(**fields: Any) -> bytes:
    """Returns an `Event` with these fields, as the bytes of one record in an event file."""
    return _framed(Event(**fields))


def _framed(event: Any) -> bytes:
    file = io.BytesIO()
    RecordWriter(file).write(event.SerializeToString())
    return file.getvalue()


def header(wall_time: float) -> bytes:
    """Returns the record with which an event file must begin."""
    return record(wall_time=wall_time, file_version="brain.Event:2")


def scalars_record(wall_time: float, index: int, scalars: Scalars) -> bytes:
    """Returns the record that holds these scalars, at `index` on TensorBoard's x axis."""
    event = Event(wall_time=wall_time, step=index)
    add = event.summary.value.add
    for tag, value in scalars.items():
        add(tag=tag, simple_value=value)
    return _framed(event)


def media_record(wall_time: float, line: Line) -> bytes:
    """Returns the record that holds a line's images, histograms and text."""
    event = Event(wall_time=wall_time, step=line.step if line.axis == "step" else line.epoch)
    for tag, media in line.values.items():
        value = event.summary.value.add(tag=tag)
        if isinstance(media, Image):
            value.image.height, value.image.width, value.image.colorspace = media.pixels.shape
            value.image.encoded_image_string = png(media)
        elif isinstance(media, Histogram):
            value.histo.min, value.histo.max = media.edges[0], media.edges[-1]
            value.histo.num = sum(media.values)
            value.histo.bucket_limit[:], value.histo.bucket[:] = media.edges[1:], media.values
        elif isinstance(media, Text):
            value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", DT_STRING
            # TensorBoard renders Markdown, in which an indented block is shown as it is.
            block = "\n".join(f"    {row}" for row in media.text.splitlines())
            value.tensor.string_val.append(block.encode(errors="replace"))
    return _framed(event)


def wall_times(path: Path) -> Iterator[tuple[tuple[int, str], float]]:
    """Yields the index and first tag of each record of scalars, and its time, up to one that is torn or damaged."""
    data, position = path.read_bytes(), 0
    # A record is its length in 8 bytes, a CRC in 4, the event, and another CRC in 4.
    while position + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        if position + 16 + length > len(data):
            return
        try:
            event = Event.FromString(data[position + 12 : position + 12 + length])
        except DecodeError:
            return
        if event.summary.value and event.summary.value[0].HasField("simple_value"):
            yield (event.step, sys.intern(event.summary.value[0].tag)), event.wall_time
        position += 16 + length


def _name(nanoseconds: int | str) -> str:
    return f"events.out.tfevents.{nanoseconds}.scalars"


def _files_in(folder: Path) -> list[Path]:
    """Returns the folder's event files that are not empty, oldest first."""
    return sorted(path for path in folder.glob(_name("[0-9]" * 19)) if path.stat().st_size)


def start_anew(folder: Path, records: Iterable[bytes]) -> Path:
    """Replaces a folder's curves with these records, so that a running TensorBoard follows. Returns the new file.

    TensorBoard's loaders go on to a file with a later name. The Rust loader then drops a tag's points as their steps
    come again, and the Python loader drops all at a second START. The Python loader also stops for good if its file
    is deleted, so old files are emptied instead.
    """
    stale, now = _files_in(folder), time.time()
    # The new name must sort last, even if another machine's clock named the old files.
    number = max([time.time_ns(), *(int(path.name.split(".")[3]) + 1 for path in stale)])
    path = folder / _name(number)
    with replacing(path) as temporary:
        with temporary.open("wb") as file:
            file.write(header(now) + 2 * record(wall_time=now, session_log={"status": "START"}))
            file.writelines(records)
        for old in stale:  # before the new one shows, or the loader would report the change as a fault
            old.with_name(".emptied").touch()
            old.with_name(".emptied").replace(old)
    return path


class EventFile:
    """A run's open TensorBoard file, in which a step's values are indexed by step and an epoch's by epoch."""

    def __init__(
        self,
        folder: RunFolder,
        earlier: Iterable[tuple[str, int, int, Scalars]],
        earlier_media: Iterable[tuple[float, Line]] = (),
    ) -> None:
        """Writes all earlier values anew, since TensorBoard's purge from a step on cannot tell steps from epochs."""
        stale = _files_in(folder.tensorboard)
        times = dict(wall_times(stale[-1])) if stale else {}

        def scalars() -> Iterator[bytes]:
            # A line that `inspect` has added takes the time of the one before it.
            latest = min(times.values(), default=time.time())
            for axis, step, epoch, values in earlier:
                index = step if axis == "step" else epoch
                latest = times.get((index, next(iter(values), "")), latest)
                yield scalars_record(latest, index, values)

        path = start_anew(folder.tensorboard, chain(scalars(), starmap(media_record, earlier_media)))
        with writing(path):
            self._file: BinaryIO = path.open("ab")

    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None:
        """Appends the scalars of a step or an epoch, and flushes them."""
        self._append(scalars_record(time.time(), step if axis == "step" else epoch, scalars))

    def write_media(self, line: Line) -> None:
        """Appends a line's images, histograms and text, and flushes them."""
        self._append(media_record(time.time(), line))

    def _append(self, framed: bytes) -> None:
        with writing(self._file.name):
            self._file.write(framed)
            self._file.flush()

    def close(self) -> None:
        """Closes the file, ignoring any error."""
        with suppress(OSError):  # a failed write has been reported already
            self._file.close()
