"""metrics.jsonl, with one line per logged step or epoch, and the other formats that mirror it."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from steadytrain.contracts import Scalars
from steadytrain.errors import UsageError
from steadytrain.files import replacing, to_json, writing
from steadytrain.limits import LINE_BYTES, LimitError
from steadytrain.loggers.events import EventFile
from steadytrain.runs.folder import RunFolder

_INDEX_KEYS = ("axis", "step", "epoch")
# Each has `write(axis, step, epoch, scalars)` and `close()`. At every start and rollback it is made anew, from the
# `RunFolder` and the lines that stand, each a tuple of `write`'s arguments.
_FORMATS = (EventFile,)


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines, with "nan" and "inf" as floats again. A torn end is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), b""), 1):
            if len(text) > LINE_BYTES:
                raise LimitError(f"{path}, line {number},", f"it is longer than {LINE_BYTES // 2**20} MB")
            try:
                line = {
                    key: value if key in _INDEX_KEYS else float(value)
                    for key, value in json.loads(text).items()
                }
            except (ValueError, AttributeError, TypeError, RecursionError, OverflowError) as error:
                if text.endswith(b"\n") and file.read(1):
                    raise UsageError(
                        f"{path}, line {number} is damaged. Mend or delete that line."
                    ) from error
                return
            yield line


def tags_of(line: dict[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in line.items() if tag not in _INDEX_KEYS}


class MetricsLog:
    """Writes each line in every format. It writes nothing until `rewind` has opened it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._mirrors: list[Any] = []

    def rewind(self, stands: Callable[[dict[str, Any]], bool]) -> None:
        """Keeps only the lines that stand."""
        self.close()
        path = self._folder.metrics
        with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(to_json(line) + "\n" for line in read_metrics(path) if stands(line))
        with writing(path):
            self._file = path.open("a+b")
        for mirror in _FORMATS:
            lines = (
                (line["axis"], line["step"], line["epoch"], tags_of(line)) for line in read_metrics(path)
            )
            self._mirrors.append(mirror(self._folder, lines))

    def rescue(self) -> None:
        """Writes the lines so far to the folder again. The open file has them, even if it was deleted."""
        if self._file:
            with replacing(self._folder.metrics) as temporary, temporary.open("wb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)

    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None:
        if not self._file:
            return
        line = to_json({"axis": axis, "step": step, "epoch": epoch, **scalars}) + "\n"
        with writing(self._folder.metrics):
            self._file.write(line.encode())
            self._file.flush()
        for mirror in self._mirrors:
            mirror.write(axis, step, epoch, scalars)

    def sync(self) -> None:
        """A checkpoint must not outlast the lines before it."""
        if self._file:
            with writing(self._folder.metrics):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # a failed write has been reported already
                self._file.close()
        for mirror in self._mirrors:
            mirror.close()
        self._file, self._mirrors = None, []
