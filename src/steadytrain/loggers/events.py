"""TensorBoard's event files. Its own writer needs a thread and a fifth of a second of imports."""

import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING

from steadytrain.boundary.media import png
from steadytrain.contracts import Histogram, Image, Line, Scalars, Text
from steadytrain.files import replacing, writing
from steadytrain.runs.folder import RunFolder


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc(data: bytes) -> bytes:
    crc, table = 0xFFFFFFFF, _CRC32C
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(**fields: Any) -> bytes:
    return _framed(Event(**fields))


def _framed(event: Any) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def header(wall_time: float) -> bytes:
    return record(wall_time=wall_time, file_version="brain.Event:2")


def scalars_record(wall_time: float, index: int, scalars: Scalars) -> bytes:
    event = Event(wall_time=wall_time, step=index)
    add = event.summary.value.add
    for tag, value in scalars.items():
        add(tag=tag, simple_value=value)
    return _framed(event)


def media_record(wall_time: float, line: Line) -> bytes:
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
            block = "\n".join(f"    {one}" for one in media.text.splitlines())
            value.tensor.string_val.append(block.encode(errors="replace"))
    return _framed(event)


def wall_times(path: Path) -> Iterator[float]:
    """Of each record of scalars, as far as the file is whole."""
    data, position = path.read_bytes(), 0
    while position + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        if position + 16 + length > len(data):
            return
        try:
            event = Event.FromString(data[position + 12 : position + 12 + length])
        except DecodeError:
            return
        if event.summary.value and event.summary.value[0].HasField("simple_value"):
            yield event.wall_time
        position += 16 + length


class EventFile:
    """A run's values in TensorBoard, each indexed by its own axis."""

    def __init__(
        self,
        folder: RunFolder,
        earlier: Iterable[tuple[str, int, int, Scalars]],
        earlier_media: Iterable[tuple[float, Line]] = (),
    ) -> None:
        """The file is written anew, because TensorBoard's readers disagree on how to purge one."""
        stale, now = sorted(folder.tensorboard.glob("events.out.tfevents.*.scalars")), time.time()
        times = chain(wall_times(stale[-1]) if stale else (), repeat(now))
        path = folder.tensorboard / f"events.out.tfevents.{time.time_ns()}.scalars"
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(header(now))
            for axis, step, epoch, scalars in earlier:
                file.write(scalars_record(next(times), step if axis == "step" else epoch, scalars))
            file.writelines(media_record(*timed) for timed in earlier_media)
        with writing(path):
            for old in stale:
                old.unlink()
            self._file: BinaryIO = path.open("ab")

    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None:
        self._append(scalars_record(time.time(), step if axis == "step" else epoch, scalars))

    def write_media(self, line: Line) -> None:
        self._append(media_record(time.time(), line))

    def _append(self, framed: bytes) -> None:
        with writing(self._file.name):
            self._file.write(framed)
            self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a failed write has been reported already
            self._file.close()
