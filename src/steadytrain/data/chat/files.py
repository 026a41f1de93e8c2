"""Finds the files of each split, and reads their records, each with its place in its file."""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from steadytrain.data.locating import candidates, existing, name_parts, named_outright, visible_files
from steadytrain.errors import UsageError, import_extra

log = logging.getLogger(__name__)

_EXPECTED = "a file of conversations in JSON, JSON Lines or Parquet, or a folder of such files"
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff,\[\]]*")


def holds_records(path: Path) -> bool:
    """Returns whether the file's name ends as that of JSON, JSON Lines or Parquet does."""
    return path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson", ".parquet"))


def find_files(path: str | None, files: Mapping[str, Any] | None) -> dict[str, list[Path]]:
    """Returns each split's files. In a folder where none is named for training, all that are left are for that."""
    if named := named_outright(path, files, _EXPECTED):
        return named
    folder = existing(path, _EXPECTED)
    found = candidates(folder, holds_records, files)
    taken = set(chain(*found.values()))
    left = [file for file in visible_files(folder) if holds_records(file) and file not in taken]
    for_scoring = [file for file in left if {"eval", "evaluation"} & set(name_parts(file))]
    found = {"train": [file for file in left if file not in for_scoring], "valid": for_scoring} | found
    if not found["train"]:
        inner = next((file.parent for file in sorted(folder.glob("[!.]*/*")) if holds_records(file)), None)
        hint = f" Its subfolders are not read. Did you mean data.path={inner}?" if inner else ""
        raise UsageError(f"{folder} has no file to train on, such as train.jsonl or train.parquet.{hint}")
    if unused := sorted(set(left).difference(*found.values())):
        log.info(
            "Data: not read, since it is named for no split: %s", ", ".join(file.name for file in unused)
        )
    return {split: paths for split, paths in found.items() if paths}


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record of a file, after its place there, such as "line 7"."""
    try:
        yield from _parquet_rows(path) if path.suffix.lower() == ".parquet" else _json_records(path)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opened(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # A byte that does not decode is kept, so that its record can be refused with its line.
    with opened(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        lines = enumerate(file, 1)
        number, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
        # JSON Lines may be larger than memory, and only that has a whole object on its first line.
        blocks: Iterable[tuple[int, str]] = (
            chain([(number, first)], lines) if _is_object(first) else [(number, first + file.read())]
        )
        for number, text in blocks:
            yield from _values_in(text, number, path)


def _is_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _values_in(text: str, line: int, path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the values that stand in a text one after another, or in an array. The text begins on that line."""
    decoder, start, end, count = json.JSONDecoder(), 0, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        passed = text.count("\n", start, gap.end())
        start, line, count = gap.end(), line + passed, count + 1
        place = f"line {line}" if passed or count == 1 else f"line {line}, record {count}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too deep or too long").removesuffix(" at")
            raise UsageError(
                f"{path}, {place}: the record that begins here is not JSON ({cause}). "
                "data=chat reads JSON, JSON Lines, and Parquet in a file that ends in .parquet."
            ) from error
        yield place, value
    if text.lstrip().startswith("[") and "]" not in text[end:]:
        raise UsageError(f"{path} ends before its array does, after line {line}. Copy or download it again.")


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "table", "A Parquet file")
    try:
        with parquet.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
            yield from ((f"row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1))
    except ValueError as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls. A template would write those out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
