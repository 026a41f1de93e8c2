"""How each column becomes numbers. It is fitted on the training rows alone, and saved with the run."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from steadytrain.data.table.cells import Cells
from steadytrain.data.table.parsing import Column, is_number, label_key
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

MOST_CATEGORIES = 100
MOST_CLASSES = 10_000
_FEW = 20  # with fewer rows, all values may well differ
_NAMES_AN_ID = re.compile(r"(?i:(^|[\W_])(id|index|idx|uuid|no|nr|row|unnamed)($|[\W_]))|[a-z]I[dD]$")
UNSEEN = -2  # and -1 is missing


@dataclass
class Field:
    """One feature, or the target."""

    name: str
    kind: Literal["number", "date", "category"]
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False  # a further input then says where a value is missing
    date_format: str | None = None
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return (len(self.categories) if self.kind == "category" else 1) + self.has_gaps


@dataclass
class Parser:
    """The user's say in how cells are read."""

    decimal: str | None = None
    is_decimal_stated: bool = False
    date_format: str | None = None
    missing: Sequence[str] = ()
    separator: str | None = None  # of the file that `decimal` is of

    def columns(self, cells: Cells, names: Iterable[Any], setting: str) -> list[Column]:
        return [Column(cells, cells.key(name, setting), self.missing) for name in names]

    def for_file(self, columns: Sequence[Column]) -> "Parser":
        """With the decimal mark that these show. A comma in any of them speaks for the file.

        If they show none, the mark of the last file holds only if that had the same separator.
        """
        separator = columns[0].cells.separator
        if self.is_decimal_stated:
            return replace(self, separator=separator)
        marks = set()
        for column in columns:
            if not ("point" in marks and column.is_plain):  # which could only say so again
                marks.add(column.decimal_mark())
        usual = self.decimal if separator in (None, self.separator) else None
        shown = "comma" if "comma" in marks else "point" if "point" in marks else None
        return replace(self, decimal=shown or usual, separator=separator)

    def quantities(self, column: Column, field: Field) -> np.ndarray:
        if field.kind == "number":
            return column.numbers(self.decimal, self.is_decimal_stated)
        days, spelling = column.days(self.date_format, field.date_format)
        field.date_format = field.date_format or spelling
        return days

    def codes(self, column: Column, field: Field) -> np.ndarray:
        codes, labels = column.labels()
        known = {label_key(category): at for at, category in enumerate(field.categories)}
        return np.array([*(known.get(label_key(label), UNSEEN) for label in labels), -1], np.int32)[codes]


def fit_feature(
    column: Column, rows: np.ndarray, parser: Parser, is_category: bool, is_named: bool
) -> Field | None:
    """None, with a warning, for a column that is left out. One that the user has named is not taken for an identifier."""
    if not (is_category or column.is_codes()) and (column.is_dates() or column.is_numeric()):
        field = Field(column.name, "date" if column.is_dates() else "number")
        values = parser.quantities(column, field)[rows]
        if not is_named and field.kind == "number" and _is_row_number(column.name, values):
            return _leave_out(column, "it looks like an identifier. To use it, name it in data.features")
        if np.isnan(values).all():
            return _leave_out(column, "it has no values")
        return standardised(field, values)
    spellings, counts, missing = _tally(column, rows)
    if not spellings:
        return None if column.name.startswith("unnamed ") else _leave_out(column, "it has no values")
    words = [one for one in spellings if not is_number(one.replace(",", "."))]
    if not is_category and 0 < 4 * len(words) < len(spellings):
        column.refuse(
            np.isin(column.text.to_numpy(zero_copy_only=False), words),
            "is not a number, as the column's other values are. "
            "Add it to data.missing, or the column to data.categorical or data.ignore.",
        )
    if not is_category and len(spellings) > max(_FEW, counts.sum() / 2):
        return _leave_out(
            column,
            f"its {len(spellings):,} different values look like identifiers or text. To use it, name it in "
            "data.categorical, or in data.text for a pretrained model",
        )
    common = [spellings[at] for at in np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]]
    if len(common) < len(spellings):
        log.warning(
            "Data: of the %s categories of '%s', the %d commonest are told apart.",
            f"{len(spellings):,}",
            column.name,
            len(common),
        )
    return Field(column.name, "category", has_gaps=missing, categories=sorted(common, key=_natural))


def class_names(columns: Sequence[Column], parser: Parser, is_stated: bool) -> list[str]:
    """Those of all splits. `is_stated` means that the user has called the target categorical."""
    first, names = columns[0], dict[str, str]()
    for column in columns:
        if not is_stated and first.is_numeric() and not first.is_dates():
            values = column.numbers(parser.for_file([column]).decimal, parser.is_decimal_stated)
            if (fractional := values % 1 > 0).any():
                column.refuse(
                    fractional,
                    "is no class. For quantities, add task=regression; or add the column to data.categorical.",
                )
        spellings, counts, _ = _tally(column, slice(None))
        if column is first:
            _check_classes(column.name, spellings, counts, is_stated)
        names = {label_key(one): one for one in spellings} | names
    if len(names) < 2:
        raise UsageError(
            f"data.target: '{first.name}' has {len(names)} different values, and classes need 2."
        )
    return sorted((key if key.lstrip("-").isdecimal() else name for key, name in names.items()), key=_natural)


def _check_classes(name: str, spellings: list[str], counts: np.ndarray, is_stated: bool) -> None:
    most = MOST_CLASSES if is_stated else min(MOST_CLASSES, max(_FEW, counts.sum() / 3))
    if len(spellings) > most:
        raise UsageError(
            f"data.target: '{name}' has {len(spellings):,} different values in {counts.sum():,} rows. "
            "For quantities, add task=regression. "
            f"For classes, of which there may be {MOST_CLASSES:,}, add the column to data.categorical."
        )
    if lone := [one for one, count in zip(spellings, counts, strict=True) if count == 1]:
        log.warning("Data: only one row has the class %s. Is it a slip, or a row of totals?", _some(lone))
    if "?" in spellings:
        log.warning("Data: '?' is read as a class. If it means that there is none, add it to data.missing.")


def _tally(column: Column, rows: Any) -> tuple[list[str], np.ndarray, bool]:
    """Each category's commonest spelling, its count, and whether any cell is missing."""
    codes, labels = column.labels()
    counts = np.bincount(codes[rows] + 1, minlength=len(labels) + 1)
    groups: dict[str, list[int]] = {}
    for at in np.argsort(-counts[1:], kind="stable")[: np.count_nonzero(counts[1:])]:
        groups.setdefault(label_key(labels[at]), []).append(at)
    if others := [(labels[group[1]], labels[group[0]]) for group in groups.values() if len(group) > 1]:
        log.info(
            "Data: in '%s', %r is read as %r%s.", column.name, *others[0], ", and so on" if others[1:] else ""
        )
    totals = np.array([sum(counts[at + 1] for at in group) for group in groups.values()], np.int64)
    spellings = [unicodedata.normalize("NFC", labels[group[0]]) for group in groups.values()]
    return spellings, totals, bool(counts[0])


def _natural(label: str) -> tuple[float, str]:
    key = label_key(label)
    return float(key) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) else np.inf, key


def _is_row_number(name: str, values: np.ndarray) -> bool:
    if len(values) < _FEW or not all((some % 1 == 0).all() for some in (values[:_FEW], values)):
        return False
    steps = np.diff(values)
    is_counting = (steps > 0).all() and np.median(steps) == 1
    return is_counting or (_NAMES_AN_ID.search(name) is not None and len(np.unique(values)) == len(values))


def standardised(field: Field, values: np.ndarray) -> Field:
    present = values[~np.isnan(values)]
    field.mean, field.has_gaps = float(present.mean()), len(present) < len(values)
    field.scale = float(present.std()) if present.min() < present.max() else 1.0
    return field


def _leave_out(column: Column, why: str) -> Field | None:
    log.warning("Data: the column '%s' is left out: %s.", column.name, why)
    return None


def _some(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:6]) + (", ..." if len(labels) > 6 else "")


def describe(field: Field) -> str:
    if field.kind == "category":
        return f"{len(field.categories)} categories: {_some(field.categories)}{'; some missing' * field.has_gaps}"
    what = f"dates as {field.date_format}, in days" if field.kind == "date" else "numbers"
    return f"{what}, mean {field.mean:.6g}, deviation {field.scale:.4g}{'; some missing' * field.has_gaps}"
