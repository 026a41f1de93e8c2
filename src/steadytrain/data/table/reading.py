"""A table file as people save it, read by Arrow into columns of trimmed text. Parquet's numbers stay numbers."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from steadytrain.errors import UsageError, suggest
from steadytrain.limits import LimitError

_SEPARATORS = "\t;,|"
_LINES_LOOKED_AT = 200
_BLOCK_BYTES = 2**22  # also the longest row
_MOST_COLUMNS = 100_000
_PARQUET_ROWS = 2**14
_STRAY_QUOTE = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*"(?:\t|$))')


def key_of(name: Any) -> str:
    """Two spellings of a column's name have the same."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).casefold().strip())


class NoSuchColumn(UsageError):
    """No row of a file names a column that was asked for."""


@dataclass
class Cells:
    """Some rows of one or more files."""

    columns: dict[str, Any]  # Arrow arrays, by key
    names: dict[str, str]  # as the header spells them, by key
    origins: Sequence[
        tuple["TableFile", int, int]
    ]  # each stretch's file, its first row there, and its length

    def __len__(self) -> int:
        return sum(length for _, _, length in self.origins)

    def place(self, row: int) -> str:
        for file, first, length in self.origins:
            if row < length:
                return file.place(first + row)
            row -= length
        raise IndexError(row)

    def key(self, name: Any, setting: str) -> str:
        if key_of(name) not in self.columns:
            path = self.origins[0][0].path
            raise NoSuchColumn(
                f"{setting}: {path} has no column '{name}'. {suggest(str(name), self.names.values())}"
            )
        return key_of(name)


def joined(parts: Sequence[Cells]) -> Cells:
    first = parts[0]
    for part in parts:
        if odd := part.columns.keys() ^ first.columns.keys():
            paths = first.origins[0][0].path, part.origins[0][0].path
            raise UsageError(
                f"Only one of {paths[0]} and {paths[1]} has the column '{min(odd)}', so they are not one split. "
                "Name each split's files in data.files."
            )
    columns = {key: _chunked([part.columns[key] for part in parts]) for key in first.columns}
    return Cells(columns, first.names, [origin for part in parts for origin in part.origins])


def _chunked(arrays: list[Any]) -> Any:
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(pa.string()) for array in arrays]
    return pa.chunked_array([chunk for array in arrays for chunk in getattr(array, "chunks", [array])])


@dataclass
class TableFile:
    """The header is the first full row that holds any of `wanted`, unless `columns` names them all."""

    path: Path
    wanted: Sequence[str]
    columns: Sequence[str] | None = None
    encoding: str = "utf-8"
    encoding_key: str = "data.encoding"

    def read(self) -> Cells:
        return joined(list(self.stretches()))

    def stretches(self) -> Iterator[Cells]:
        """A few megabytes at a time, without the empty rows."""
        first = 0
        with self._naming_faults():
            with self.path.open("rb") as file:
                self._is_parquet = file.read(4) == b"PAR1"
            for names, arrays in self._parquet() if self._is_parquet else self._delimited():
                keys = list(map(key_of, names))
                if twice := [name for name, count in Counter(keys).items() if count > 1]:
                    raise UsageError(f"{self.path} has two columns named '{twice[0]}'. Rename one.")
                if length := len(arrays[0]):
                    yield Cells(
                        dict(zip(keys, arrays, strict=True)),
                        dict(zip(keys, names, strict=True)),
                        [(self, first, length)],
                    )
                first += length
        if not first:
            raise UsageError(f"{self.path} has no rows of data.")

    def place(self, row: int) -> str:
        if self._is_parquet:
            return f"{self.path}, row {row + 1}"
        return f"{self.path}, line {next(islice(self._data_rows(), row, None))[0]}"

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except LookupError as error:
            raise UsageError(f"{self.encoding_key}: {error}. Try utf-8 or cp1252.") from error
        except UnicodeError as error:
            raise UsageError(
                f"{self.path} is not text in {self.encoding.upper()}. Save it as CSV in UTF-8 or as Parquet, or name its "
                f"encoding, such as {self.encoding_key}=cp1252 or utf-16."
            ) from error
        except (OSError, pa.ArrowException, csv.Error) as error:
            raise UsageError(
                f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error

    def _parquet(self) -> Iterator[tuple[list[str], list[Any]]]:
        if self.columns:
            raise UsageError(
                f"data.columns is for a file without a header, and {self.path} names its columns."
            )
        for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(_PARQUET_ROWS):
            yield batch.schema.names, list(map(_plain, batch.columns))

    # Delimited text

    def _lines(self) -> Iterator[str]:
        encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
        with io.TextIOWrapper(pa.input_stream(self.path), encoding, newline="") as text:
            while line := text.readline(_BLOCK_BYTES):
                if len(line) == _BLOCK_BYTES:
                    raise LimitError(self.path, f"a line is longer than {_BLOCK_BYTES // 2**20} MB")
                yield line

    def _rows(
        self, separator: str, quoted: bool, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the number of its first line. This slower reader only looks and locates."""
        csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader, line = (
            csv.reader(islice(self._lines(), start, stop), delimiter=separator, quoting=quoting),
            start + 1,
        )
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = start + reader.line_num + 1

    def _data_rows(self) -> Iterator[tuple[int, list[str]]]:
        return islice(self._rows(self._separator, self._quoted, self._start), self._has_header, None)

    def _find_header(self) -> list[str]:
        """Returns a name for each column, which is empty where the header has none."""
        samples = {one: list(self._rows(one, True, stop=_LINES_LOOKED_AT)) for one in _SEPARATORS}
        if not samples[","]:
            raise UsageError(f"{self.path} is empty.")
        wanted = set(map(key_of, self.columns or self.wanted))
        fits = {}
        for separator, rows in samples.items():
            if self.columns:
                at = next((at for at, (_, row) in enumerate(rows) if len(row) == len(self.columns)), None)
            else:
                at = _header_among([row for _, row in rows], wanted)
            if at is not None:
                width = len(rows[at][1])
                agreeing = sum(len(row) == width for _, row in rows[at:]) / len(rows[at:])
                fits[separator] = width > 1, agreeing, width, -at
        if not fits:
            raise self._no_header(samples)
        self._separator = max(fits, key=fits.__getitem__)
        rows = samples[self._separator][-fits[self._separator][-1] :]
        self._start, header = rows[0][0] - 1, rows[0][1]
        self._has_header = not self.columns or set(map(key_of, header)) == wanted
        if self.columns and not self._has_header and fits[self._separator][-1]:
            self._start = 0  # rows of another width are named below, not passed over
        names = header if self._has_header else list(map(str, self.columns or ()))
        # A separator may end every row but the header.
        if rows[1:] and all(row[len(names) :] == [""] for _, row in rows[1:]):
            self._start, self._has_header = rows[1][0] - 1, False
            return [*names, ""]
        return names

    def _no_header(self, samples: dict[str, list[tuple[int, list[str]]]]) -> UsageError:
        likeliest = max((row for rows in samples.values() for _, row in rows[:10]), key=len)
        if self.columns:
            return UsageError(
                f"data.columns has {len(self.columns)} names, and the rows of {self.path} have {len(likeliest)} cells."
            )
        return NoSuchColumn(
            f"No row of {self.path} names the column '{self.wanted[0]}'. {suggest(self.wanted[0], (one[:40] for one in likeliest))} "
            "If the file has no header, name its columns in data.columns."
        )

    def _find_quoting(self, width: int) -> None:
        """In much tab-separated text a quotation mark is an ordinary character. Elsewhere a stray one would swallow rows."""
        has_stray = has_odd = False
        is_regular = tabs = self._separator == "\t"
        for text in islice(self._lines(), self._start, None):
            if '"' in text:
                has_odd = has_odd or text.count('"') % 2 == 1
                has_stray = has_stray or (tabs and _STRAY_QUOTE.search(text.rstrip("\r\n")) is not None)
            if is_regular and text.count("\t") != width - 1:
                is_regular = text.isspace()
        self._quoted = not (is_regular and has_stray)
        if self._quoted and has_odd:
            reader = csv.reader(
                islice(self._lines(), self._start, None), delimiter=self._separator, strict=True
            )
            line = self._start + 1
            try:
                for _ in reader:
                    line = self._start + reader.line_num + 1
            except csv.Error as error:
                raise UsageError(
                    f"{self.path}, line {line}: a quotation mark opens a cell, and none closes it."
                ) from error

    def _delimited(self) -> Iterator[tuple[list[str], list[Any]]]:
        header = self._find_header()
        self._find_quoting(len(header))
        if len(header) > _MOST_COLUMNS:
            raise LimitError(self.path, f"it has more than {_MOST_COLUMNS:,} columns")
        names = [name or f"unnamed {at + 1}" for at, name in enumerate(header)]
        numbered, blank = list(map(str, range(len(names)))), f'\ufeff" \t{self._separator}'
        try:
            batches = pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(
                    column_names=numbered,
                    skip_rows=self._start,
                    encoding=self.encoding,
                    block_size=_BLOCK_BYTES,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    quote_char='"' if self._quoted else False,
                    newlines_in_values=self._quoted,
                    invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
            )
            header_rows = int(self._has_header)
            for batch in batches:
                arrays = _without_empty_rows(
                    [pc.utf8_trim_whitespace(one[header_rows:]) for one in batch.columns]
                )
                header_rows = 0
                yield names, arrays
        except pa.ArrowInvalid as error:
            for line, row in self._data_rows():
                if len(row) != len(names):
                    raise UsageError(
                        f"{self.path}, line {line} has {len(row)} cells, and the table has {len(names)} columns: "
                        f"{self._separator.join(row)[:80]!r}. Mend or delete it."
                    ) from error
            raise


def _header_among(rows: list[list[str]], wanted: Collection[str]) -> int | None:
    """A title or a note may hold a column's name too, but is narrower than the rows below it."""
    holding = [at for at, row in enumerate(rows) if any(key_of(cell) in wanted for cell in row)]
    widths = [max(at for at, cell in enumerate(row) if cell) + 1 for row in rows]
    for at in holding:
        if widths[at] >= Counter(widths[at + 1 :] or [0]).most_common(1)[0][0]:
            return at
    return holding[0] if holding else None


def _without_empty_rows(arrays: list[Any]) -> list[Any]:
    is_empty = np.ones(len(arrays[0]), bool)
    for array in arrays:
        is_empty &= pc.binary_length(array).to_numpy() == 0
        if not is_empty.any():
            return arrays
    return [array.filter(~is_empty) for array in arrays]


def _plain(array: Any) -> Any:
    """Numbers, or text as a CSV file would give it. A nested column stays, to be refused if it is used."""
    kind = array.type
    if (
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or pa.types.is_nested(kind)
        or "binary" in str(kind)
    ):
        return array
    return pc.utf8_trim_whitespace(array.cast(pa.string()).fill_null(""))
