"""metrics.jsonl and TensorBoard, kept alike: one line and one event per logged step or epoch."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, BinaryIO

from steadytrain.contracts import Scalars
from steadytrain.errors import UsageError
from steadytrain.files import replacing, to_json, writing
from steadytrain.runs import events
from steadytrain.runs.folder import RunFolder

_INDEX_KEYS = ("axis", "step", "epoch")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines, with "nan" and "inf" as floats again. A torn end is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = {
                    key: value if key in _INDEX_KEYS else float(value)
                    for key, value in json.loads(text).items()
                }
            except (ValueError, AttributeError, TypeError) as error:
                if text.endswith(b"\n") and file.read(1):
                    raise UsageError(
                        f"{path}, line {number} is damaged. Mend or delete that line."
                    ) from error
                return
            yield line


def tags_of(line: dict[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in line.items() if tag not in _INDEX_KEYS}


class MetricsLog:
    """A `Sink`. It writes nothing until `rewind` has opened it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._files: list[BinaryIO] = []

    def rewind(self, step: int, epochs: int) -> None:
        """Keeps the lines up to `step`, and of the first `epochs` epochs.

        The event file is written anew, because TensorBoard's readers disagree on how to purge one.
        """
        self.close()
        stale = sorted(self._folder.tensorboard.glob("events.out.tfevents.*.scalars"))
        now = time.time()
        path = self._folder.tensorboard / f"events.out.tfevents.{time.time_ns()}.scalars"
        times = chain(events.wall_times(stale[-1]) if stale else (), repeat(now))
        with (
            replacing(path) as new_events,
            replacing(self._folder.metrics) as new_lines,
            new_events.open("wb") as event_file,
            new_lines.open("w", encoding="utf-8") as line_file,
        ):
            event_file.write(events.header(now))
            for line in read_metrics(self._folder.metrics):
                if line["step"] <= step and (line["axis"] == "step" or line["epoch"] < epochs):
                    line_file.write(to_json(line) + "\n")
                    event_file.write(events.scalars_record(next(times), line[line["axis"]], tags_of(line)))
        with writing(path):
            for old in stale:
                old.unlink()
            self._files = [self._folder.metrics.open("a+b"), path.open("ab")]

    def rescue(self) -> None:
        """Writes the lines so far to the folder again. The open file has them, even if it was deleted."""
        for file in self._files[:1]:
            with replacing(self._folder.metrics) as temporary, temporary.open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)

    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None:
        if not self._files:
            return
        line = to_json({"axis": axis, "step": step, "epoch": epoch, **scalars}) + "\n"
        event = events.scalars_record(time.time(), step if axis == "step" else epoch, scalars)
        for file, data in zip(self._files, (line.encode(), event), strict=True):
            with writing(file.name):
                file.write(data)
                file.flush()

    def sync(self) -> None:
        """A checkpoint must not outlast the lines before it."""
        for file in self._files[:1]:
            with writing(self._folder.metrics):
                os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # a failed write has been reported already
                file.close()
        self._files = []
