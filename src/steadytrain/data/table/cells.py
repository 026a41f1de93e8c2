"""Rows of a table in memory, which remember their place in the file so that an error can name it."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from steadytrain.data.table.choices import Unclear
from steadytrain.errors import UsageError, suggest


def key_of(name: Any) -> str:
    """Returns a column name's key, in which case does not matter and spaces, hyphens and underscores are alike."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).casefold().strip())


class NoSuchColumn(Unclear):
    """A file lacks a column that was asked for."""


class Stretch(NamedTuple):
    """A range of consecutive rows of one file."""

    path: Path
    first: int  # among the file's rows of data
    length: int
    locate: Callable[[int], str]  # from such a row's index to "line 7"


@dataclass
class Cells:
    """Some rows of one or more files, held by column. A column's key is `key_of` its name."""

    columns: dict[str, Any]  # Arrow arrays, by key
    names: dict[str, str]  # as the header spells them, by key
    stretches: Sequence[Stretch]
    separator: str | None  # only delimited text has one

    def __len__(self) -> int:
        return sum(stretch.length for stretch in self.stretches)

    @property
    def path(self) -> Path:
        """The file that the first row comes from."""
        return self.stretches[0].path

    def first(self, count: int) -> "Cells":
        """Returns the first `count` rows."""
        *stretches, last = self.stretches
        while count <= (before := sum(stretch.length for stretch in stretches)):
            *stretches, last = stretches
        columns = {key: column[:count] for key, column in self.columns.items()}
        return Cells(columns, self.names, [*stretches, last._replace(length=count - before)], self.separator)

    def place(self, row: int) -> str:
        """Returns a row's file and place in it, such as "train.csv, line 7"."""
        for stretch in self.stretches:
            if row < stretch.length:
                return f"{stretch.path}, {stretch.locate(stretch.first + row)}"
            row -= stretch.length
        raise IndexError(row)

    def key(self, name: Any, setting: str) -> str:
        """Returns the key of the named column. If there is none, it raises `NoSuchColumn` and blames `setting`."""
        if key_of(name) not in self.columns:
            nearest = suggest(str(name), self.names.values())
            raise NoSuchColumn(f"{setting}: {self.path} has no column '{name}'. {nearest}")
        return key_of(name)


def joined(parts: Sequence[Cells]) -> Cells:
    """Returns the rows of all the parts, in order. The parts must have the same columns."""
    first = parts[0]
    for part in parts:
        if odd := part.columns.keys() ^ first.columns.keys():
            raise UsageError(
                f"Only one of {first.path} and {part.path} has the column '{min(odd)}', so they are not one split. "
                "Name each split's files in data.files."
            )
    columns = {key: _chunked([part.columns[key] for part in parts]) for key in first.columns}
    stretches = [stretch for part in parts for stretch in part.stretches]
    return Cells(columns, first.names, stretches, first.separator)


def _chunked(arrays: list[Any]) -> Any:
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(pa.string()) for array in arrays]
    return pa.chunked_array([chunk for array in arrays for chunk in getattr(array, "chunks", [array])])
