"""Formats tables for a terminal or a spreadsheet, so that neither takes a user's text for a command."""

import csv
import re
from collections.abc import Iterable
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+]([\d.,]+([eE][-+]?\d+)?)?")


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Writes the rows as CSV, escaping any cell that a spreadsheet would run as a formula."""
    plain = csv.writer(file, lineterminator="\n")
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = list(map(_as_text, row))
        # Before Python 3.13, csv leaves a lone CR unquoted, and the rest of the cell becomes a row.
        has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoted if has_return else plain).writerow(cells)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def aligned(rows: Iterable[Iterable[str]]) -> str:
    """Returns the rows as lines of text, with their cells in columns."""
    from tabulate import tabulate  # Most runs print no table.

    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def in_columns(rows: Iterable[Iterable[str]]) -> str:
    """Returns the rows as right-aligned text, from which `cells_of` gets them back."""
    cells = [[" ".join(cell.split()) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def cells_of(text: str) -> list[list[str]]:
    """Returns the rows of a text that `in_columns` has written."""
    return [re.split(" {2,}", line.strip()) for line in text.split("\n")]


def printable(text: str) -> str:
    """Returns the text with control characters spelt out, so that a stranger's text cannot steer the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    )


def show(cell: Any) -> str:
    """Returns a cell as text: a float to six significant digits, and None as ""."""
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)
