"""A file that a run appends to, with one JSON value a line and a checksum for each line."""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, BinaryIO

from steadytrain.errors import DamagedError
from steadytrain.files.io import replacing, to_json, writing
from steadytrain.files.limits import LINE_BYTES, LimitError
from steadytrain.runs import checksums

log = logging.getLogger(__name__)

Record = dict[str, Any]
INDEX_KEYS = ("axis", "step", "epoch")  # of a line of metrics.jsonl; the other keys are tags
_UNREADABLE = (ValueError, LookupError, AttributeError, TypeError, RecursionError, OverflowError)


class JsonLines:
    """A JSON Lines file with checksums. Iterating yields its records, or raises `DamagedError` at a bad line.

    Read it at any time, and append between `rewind` and `close`. `convert` makes a record of a line's JSON.
    """

    def __init__(self, path: Path, line_bytes: int, convert: Callable[[Any], Record]) -> None:
        self.path, self._line_bytes, self._convert = path, line_bytes, convert
        self._open: list[BinaryIO] = []  # the checksums, and then the file

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self._sound_lines())

    def copy_to(self, target: Path, keeps: Callable[[Record], bool]) -> None:
        """Copies to `target` the lines whose records `keeps` accepts, without their checksums."""
        with writing(target), target.open("wb") as file:
            file.writelines(text + b"\n" for text, record in self._sound_lines() if keeps(record))

    def _sound_lines(self) -> Iterator[tuple[bytes, Record]]:
        for number, text, record in self._lines():
            if record is None:
                raise DamagedError(
                    f"{self.path}, line {number} is damaged. Restore the file from a copy, or delete that line. "
                    f"If it was changed on purpose, delete {checksums.list_of(self.path)}."
                )
            yield text, record

    def _lines(self) -> Iterator[tuple[int, bytes, Record | None]]:
        """Yields each line's number, text and record, which is None if it is damaged. A torn end is left out."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # a live run may add more, which the list then lacks
            entries = checksums.listed(self.path) or []
            # The lines come in the list's order, though a rewind has left some of its entries without a line.
            last_place = {checksum: place for place, checksum in enumerate(entries)}
            reached, is_checked = 0, bool(entries)
            lines = iter(lambda: file.readline(min(self._line_bytes + 1, size - file.tell())), b"")
            for number, line in enumerate(lines, 1):
                if len(line) > self._line_bytes:
                    raise LimitError(
                        f"{self.path}, line {number},", f"it is longer than {self._line_bytes // 2**20} MB"
                    )
                text, is_whole = line.rstrip(b"\r\n"), line.endswith(b"\n")
                if not is_whole and checksums.checksum_of(text[:-1]) in last_place:
                    text = text[:-1]  # only its line break is damaged
                record, checksum = None, checksums.checksum_of(text)
                if is_listed := last_place.get(checksum, -1) >= reached:
                    reached = entries.index(checksum, reached) + 1
                if is_listed or not is_checked:
                    with suppress(*_UNREADABLE):
                        record = self._convert(json.loads(text))
                if record is None and not (is_whole and (is_checked or file.tell() < size)):
                    return
                yield number, text, record
                # In a copy of a live run, the list may end before the file does.
                is_checked = is_checked and checksum != entries[-1]

    def rewind(self, stands: Callable[[Record], bool]) -> None:
        """Keeps only the lines whose records `stands` accepts, and opens the file for appending.

        Training does not need a damaged line, so that is dropped with a warning, and a copy of the old file is kept.
        """
        self.close()
        damaged, kept = [], []
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            for number, text, record in self._lines():
                if record is None:
                    damaged.append(number)
                elif stands(record):
                    file.write(text + b"\n")
                    kept.append(checksums.checksum_of(text))
            # Each `in` uses the list up to its match, so lines count as listed only while they keep its order.
            remaining = iter(checksums.listed(self.path) or ())
            unlisted = list(dropwhile(lambda checksum: checksum in remaining, kept))
            checksums.add_to_list(self.path, unlisted or kept[-1:])  # both end with the same line
            if damaged:
                self._set_aside(damaged)
        with writing(self.path):
            self._open = [path.open("a+b") for path in (checksums.list_of(self.path), self.path)]

    def replace(self, records: Iterable[Record]) -> None:
        """Writes the whole file anew. The checksums come first, so that a kill leaves the old lines or the new."""
        if texts := [to_json(record).encode() for record in records]:
            with replacing(self.path) as temporary:
                temporary.write_bytes(b"".join(text + b"\n" for text in texts))
                checksums.add_to_list(self.path, list(map(checksums.checksum_of, texts)))

    def _set_aside(self, damaged: list[int]) -> None:
        aside = self.path.with_name(f"damaged_{time.time_ns()}_{self.path.name}")
        shutil.copyfile(self.path, aside)
        lines = (
            f"line {damaged[0]} is"
            if len(damaged) == 1
            else f"{len(damaged)} lines, from line {damaged[0]}, are"
        )
        log.warning(
            "In %s, %s damaged, and left out. The file as it was is now %s.", self.path, lines, aside.name
        )

    def append(self, record: Record) -> None:
        """Appends a record and flushes it. Its checksum is written first, so that a kill leaves no line unlisted."""
        text = to_json(record).encode()
        entry = checksums.entry_for(checksums.checksum_of(text))
        with writing(self.path):
            for file, content in zip(self._open, (entry, text + b"\n"), strict=True):
                file.write(content)
                file.flush()

    def sync(self) -> None:
        """Makes sure that the appended lines and their checksums are on disk."""
        with writing(self.path):
            for file in list(self._open):
                os.fsync(file.fileno())

    def write_again(self, path: Path) -> None:
        """Copies the open file and its checksums to `path`. They still have all lines after their folder is lost."""
        for file, target in zip(self._open, (checksums.list_of(path), path), strict=False):
            with replacing(target) as temporary, temporary.open("wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)

    def close(self) -> None:
        """Ends appending. The file can still be read."""
        files, self._open = self._open, []
        for file in files:
            with suppress(OSError):  # a failed write has been reported already
                file.close()


def metrics_file(path: Path) -> JsonLines:
    """Returns the metrics.jsonl at this path, to read or to append to."""
    return JsonLines(path, LINE_BYTES, _with_floats)


def _with_floats(line: Any) -> dict[str, Any]:
    return {key: value if key in INDEX_KEYS else float(value) for key, value in line.items()}
