"""Reads workbooks and JSON, the formats that come row by row as Python values. Each file is read whole."""

import io
import json
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa

from steadytrain.data.table.cells import key_of
from steadytrain.data.table.choices import Choice, Unclear
from steadytrain.data.table.layout import Row, from_header, no_header
from steadytrain.errors import UsageError, import_extra, suggest

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive's first bytes, and an older Excel's
JSON = (".jsonl", ".ndjson", ".json")
_ROWS_LOOKED_AT = 200  # for the header

# The columns' names, their Arrow arrays, and a function from a row's index to its place in the file.
Read = tuple[list[str], list[Any], Callable[[int], str]]


def read_workbook(
    path: Path, wanted: Sequence[str], columns: Sequence[str] | None, sheet: str | None
) -> Read:
    """Reads the sheet of that name, or else the only one whose header has any of `wanted`."""
    sheets = _sheets_of(path, sheet)
    starts = {name: _start_of(rows, wanted, columns) for name, rows in sheets.items()}
    if not (fitting := [name for name, start in starts.items() if start is not None]):
        widest = max((cells for rows in sheets.values() for _, cells in rows[:10]), key=len, default=[])
        raise no_header(path, wanted or columns or [""], [_text(cell) for cell in widest if cell != ""])
    if fitting[1:]:
        raise Unclear(
            f"The workbook {path} has {len(fitting)} sheets that could be the table.",
            *(Choice("sheet", name, f"{len(sheets[name]):,} rows") for name in fitting[:20]),
        )
    lines, rows = zip(*sheets[fitting[0]][starts[fitting[0]] :], strict=True)
    header = list(map(_text, rows[0]))
    if columns and not set(map(key_of, wanted or columns)) <= set(map(key_of, header)):
        header = list(columns)
    else:
        lines, rows = lines[1:], rows[1:]
    named = [
        (name or f"unnamed {at + 1}", cells or [""] * len(rows))
        for at, (name, cells) in enumerate(zip_longest(header, zip(*rows, strict=True)))
        if name or any(cell != "" for cell in cells or ())
    ]
    arrays = [_array(cells) for _, cells in named]
    return [name for name, _ in named], arrays, lambda row: f"sheet '{fitting[0]}', row {lines[row]}"


def _sheets_of(path: Path, chosen: str | None) -> dict[str, list[tuple[int, list[Any]]]]:
    """Returns the rows that are not empty, each with its number."""
    calamine = import_extra("python_calamine", "table", "A workbook")
    try:
        with path.open("rb") as file:
            book = calamine.load_workbook(file)
        names = [name for name in book.sheet_names if chosen is None or key_of(name) == key_of(chosen)]
        if not names:
            raise UsageError(f"{path} has no sheet '{chosen}'. {suggest(str(chosen), book.sheet_names)}")
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in names
        }
    except calamine.CalamineError as error:
        raise UsageError(
            f"{path} cannot be read as a workbook ({error}). If it is an archive, unpack it; if it has a password, remove that."
        ) from error
    return {
        name: [(line, cells) for line, cells in enumerate(rows, 1) if any(map(_text, cells))]
        for name, rows in sheets.items()
    }


def _start_of(
    rows: list[tuple[int, list[Any]]], wanted: Sequence[str], columns: Sequence[str] | None
) -> int | None:
    """Returns the index of the table's first row, if the sheet has the table."""
    if columns:
        return 0 if rows and len(rows[0][1]) == len(columns) else None
    first = [Row(line, list(map(_text, cells))) for line, cells in rows[:_ROWS_LOOKED_AT]]
    table = from_header(first, set(map(key_of, wanted)))
    return len(first) - len(table) if table[1:] else None


def read_json(path: Path, encoding: str) -> Read:
    """Reads an object on each line, or one array of objects. A key that a row lacks is missing there."""
    with io.TextIOWrapper(pa.input_stream(path), encoding) as file:
        text = file.read().removeprefix("\ufeff")
    if text.lstrip().startswith("["):
        placed = {f"record {number}": row for number, row in enumerate(_parsed(text, str(path)), 1)}
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        placed = {f"line {number}": _parsed(line, f"{path}, line {number}") for number, line in lines}
    for place, row in placed.items():
        if not isinstance(row, dict):
            raise UsageError(f"{path}, {place} is not an object, as each row of a table must be.")
    if not (names := list(dict.fromkeys(chain.from_iterable(placed.values())))):
        raise UsageError(f"{path} has no rows of data.")
    return (
        names,
        [_array([row.get(name) for row in placed.values()]) for name in names],
        list(placed).__getitem__,
    )


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{place} is not JSON ({error}). A table is an object on each line, or one array of objects."
        ) from error


def _array(cells: Sequence[Any]) -> Any:
    """Returns numbers if all are, and otherwise text as a CSV file would have it.

    Nested values stay nested, to be refused if they are used.
    """
    if any(isinstance(cell, list | dict) for cell in cells):
        return pa.array([[_text(cell)] for cell in cells])
    present = [cell for cell in cells if cell not in ("", None)]
    if all(type(cell) is float for cell in present) and any(cell % 1 for cell in present):
        return pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    return pa.array(map(_text, cells), pa.string())


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # a workbook stores 3 as 3.0
        return str(int(cell))
    return "" if cell is None else str(cell).strip()
