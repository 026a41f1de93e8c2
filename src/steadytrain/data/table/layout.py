"""What Arrow must be told about a file of delimited text: its separator, its header's place, and its quoting.

Python's own reader serves here, and to find a fault's line. It is too slow to read the table itself.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from steadytrain.data.table.cells import NoSuchColumn, key_of
from steadytrain.data.table.choices import Choice
from steadytrain.errors import UsageError, suggest
from steadytrain.files.limits import LimitError

LINE_BYTES = 2**22
_MOST_COLUMNS = 100_000
_SEPARATORS = "\t;,|"
_LINES_LOOKED_AT = 200
_STRAY_QUOTE = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*"(?:\t|$))')


class Row(NamedTuple):
    """A row of the file that is not empty."""

    line: int  # on which the row begins, counted from 1
    cells: list[str]  # trimmed


class Layout:
    """Finds a delimited file's separator, header and quoting. The header is the first full row with any of `wanted`.

    With `columns`, the file has no header, unless its first row repeats those names or holds all of `wanted`.
    """

    def __init__(
        self, path: Path, encoding: str, wanted: Sequence[str], columns: Sequence[str] | None
    ) -> None:
        self._path, self._encoding, self._wanted, self._columns = path, encoding, wanted, columns
        self.skipped_lines, self.is_quoted = 0, True
        self.separator, (first, *below) = self._find_first_row()
        self.has_header = not columns or self._is_header(first)
        self.names = first.cells if self.has_header else list(columns or ())  # "" where the header has none
        above = takewhile(lambda row: row.line < first.line, self._rows(self.separator))
        # Without a header, a short row above the first full one is a title only if it has a single cell.
        if self.has_header or all(len(row.cells) == 1 for row in above):
            self.skipped_lines = first.line - 1
        if below and all(row.cells[len(self.names) :] == [""] for row in below):
            self.names = [*self.names, ""]  # a separator ends every row but the header
            self.skipped_lines, self.has_header = below[0].line - 1, False
        elif self.has_header and _have_row_names(below, len(self.names)):
            self.names = ["", *self.names]
            self.skipped_lines, self.has_header = below[0].line - 1, False
        if len(self.names) > _MOST_COLUMNS:
            raise LimitError(path, f"it has more than {_MOST_COLUMNS:,} columns")
        self._find_quoting()

    def data_rows(self) -> Iterator[Row]:
        """Yields the rows below the header that are not empty."""
        return islice(self._rows(self.separator), self.has_header, None)

    def _lines(self) -> Iterator[str]:
        encoding = "utf-8-sig" if self._encoding.lower() in ("utf-8", "utf8") else self._encoding
        with io.TextIOWrapper(pa.input_stream(self._path), encoding, newline="") as text:
            for line in islice(iter(lambda: text.readline(LINE_BYTES), ""), self.skipped_lines, None):
                if len(line) == LINE_BYTES:
                    raise LimitError(self._path, f"a line is longer than {LINE_BYTES // 2**20} MB")
                yield line

    def _rows(self, separator: str, most_lines: int | None = None, strict: bool = False) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), LINE_BYTES))
        quoting: Any = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        reader = csv.reader(
            islice(self._lines(), most_lines), delimiter=separator, quoting=quoting, strict=strict
        )
        line = first_line = self.skipped_lines + 1
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield Row(line, cells)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise UsageError(
                f"{self._path}, line {line}: a quotation mark opens a cell, and none closes it."
            ) from error

    def _find_first_row(self) -> tuple[str, list[Row]]:
        """Returns the separator under which most rows are as wide as the table's first, and the rows from there."""
        samples = {separator: list(self._rows(separator, _LINES_LOOKED_AT)) for separator in _SEPARATORS}
        if not samples[","]:
            raise UsageError(f"{self._path} is empty.")
        tables = {
            separator: table for separator, rows in samples.items() if (table := self._table_among(rows))
        }
        if not tables:  # spaces are what R's write.table puts between cells, but they also stand within cells
            spaced = self._table_among(list(self._rows(" ", _LINES_LOOKED_AT)))
            if spaced[1:] and len({len(row.cells) for row in spaced[1:]}) == 1 and spaced[0].cells[1:]:
                return " ", spaced
            raise self._no_table(max((row.cells for rows in samples.values() for row in rows[:10]), key=len))

        def fit(table: list[Row]) -> tuple[bool, float, int]:
            width = len(table[0].cells)
            return width > 1, sum(len(row.cells) == width for row in table) / len(table), width

        return max(tables.items(), key=lambda item: fit(item[1]))

    def _table_among(self, rows: list[Row]) -> list[Row]:
        if not self._columns:
            return from_header(rows, set(map(key_of, self._wanted)))
        fitting = (
            at for at, row in enumerate(rows) if len(row.cells) == len(self._columns) or self._is_header(row)
        )
        return rows[next(fitting, len(rows)) :]

    def _is_header(self, row: Row) -> bool:
        keys, wanted = set(map(key_of, row.cells)), set(map(key_of, self._wanted))
        holds_wanted = wanted <= keys and any(not key.isdigit() for key in wanted)
        return holds_wanted or keys == set(map(key_of, self._columns or ()))

    def _no_table(self, widest: list[str]) -> UsageError:
        if self._columns:
            return UsageError(
                f"{len(self._columns)} columns are named, and the rows of {self._path} have {len(widest)} cells."
            )
        return no_header(self._path, self._wanted, widest)

    def _find_quoting(self) -> None:
        """Sets `is_quoted`, and refuses a quotation mark that is never closed, since it would swallow rows.

        Between tabs, a quotation mark is often an ordinary character.
        """
        has_stray = has_odd = False
        is_regular = self.separator == "\t"  # each line is one row, if quotation marks mean nothing
        for line in self._lines():
            if '"' in line:
                has_odd = has_odd or line.count('"') % 2 == 1
                has_stray = has_stray or (is_regular and bool(_STRAY_QUOTE.search(line.rstrip("\r\n"))))
            if is_regular and line.count("\t") != len(self.names) - 1:
                is_regular = line.isspace()
        self.is_quoted = not (is_regular and has_stray)
        if self.is_quoted and has_odd:
            deque(self._rows(self.separator, strict=True), maxlen=0)


def no_header(path: Any, wanted: Sequence[str], widest: Sequence[str]) -> NoSuchColumn:
    """Returns the error for a file in which no row names the wanted column. It suggests names from `widest`."""
    nearest = suggest(wanted[0], (cell[:40] for cell in widest))
    return NoSuchColumn(
        f"No row of {path} names the column '{wanted[0]}'. {nearest}",
        Choice("columns", ["FIRST", "SECOND"], "with the name of each column, if the file has no header"),
    )


def _have_row_names(rows: list[Row], named: int) -> bool:
    """Returns whether each row begins with a name or number that the header has no cell for, as R writes them."""
    names = {row.cells[0] for row in rows if not re.fullmatch(r"(-?\d*[.,]\d+)?", row.cells[0])}
    if not rows or len(names) < len(rows) or any(len(row.cells) != named + 1 for row in rows):
        return False
    # Measurements may all differ too, but they do not begin near 1, as the numbers of rows do.
    numbers = [int(name) for name in names if name.lstrip("-").isdecimal()]
    return len(numbers) < len(names) or 0 <= min(numbers) <= max(numbers) / 10 + 1


def from_header(rows: list[Row], wanted: Collection[str]) -> list[Row]:
    """Returns the rows from the header on, or none if no row holds any of the `wanted` keys.

    A title or a note may hold a column's name too, but is narrower than the rows below it.
    """
    longest = 4 * max(map(len, wanted), default=0) + 100  # under a wrong separator, a cell is a whole line
    widths = [next(at for at in range(len(row.cells), 0, -1) if row.cells[at - 1]) for row in rows]
    first = len(rows)
    for at, row in enumerate(rows):
        if any(key_of(cell) in wanted for cell in row.cells if len(cell) <= longest):
            if widths[at] >= Counter(widths[at + 1 :] or [0]).most_common(1)[0][0]:
                return rows[at:]
            first = min(first, at)
    return rows[first:]
