"""Each column's kind, and how it becomes numbers. Both are fitted on the training rows and saved with the run."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from steadytrain.data.table import categories
from steadytrain.data.table.cells import Cells
from steadytrain.data.table.choices import Choice, Unclear
from steadytrain.data.table.dates import YEAR
from steadytrain.data.table.parsing import MISSING, Column, is_number

log = logging.getLogger(__name__)

MOST_CATEGORIES = 50_000  # of one column
_FEW = 20  # with fewer rows, all values may well differ
_MOST_BINS, _BINS_OF_ALL_COLUMNS = 64, 2**14
_NORMAL_QUARTILES = 1.349  # lie so many deviations apart
_CYCLES = {"day": 1.0, "week": 7.0, "year": YEAR}
_HAS_A_UNIT = re.compile(r"-?\d[\d.,]* \S{1,6}|-?\d+[.,]\d+[^\d\s.,]{1,6}")
_NAMES_AN_ID = re.compile(r"(^|_)(id|index|idx|uuid|no|nr|row|rownames|unnamed)($|_)|^$")
NAMES_A_TIME = re.compile(r"(^|_)(time|timestamp|ts|datetime|date|year|month|week|day|hour|step|t)($|_)")


@dataclass
class Field:
    """All that was fitted to one feature or target. Its attributes' names are keys in the run's table.json."""

    name: str
    kind: Literal["number", "date", "category", "label"]
    mean: float = 0.0  # of a feature, the median
    scale: float = 1.0
    has_gaps: bool = False  # a further input then says where a value is missing
    date_format: str | None = None
    categories: list[str] = field(default_factory=list)
    ignores_case: bool = False  # even of short codes
    # The file's other spellings of the categories. An ONNX graph cannot match them by rule, so it lists them.
    spellings: list[str] = field(default_factory=list)
    # Evenly spaced, from the minimum to the maximum. A field without them is neither squashed nor bounded.
    quantiles: list[float] = field(default_factory=list)
    # A date's cycles, such as "week". Each adds two inputs, a sine and a cosine.
    cycles: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        """The number of inputs that the encoder makes of this field."""
        return (len(self.categories) if self.kind == "category" else 1 + 2 * len(self.cycles)) + self.has_gaps

    def codes_of(self, labels: Sequence[str]) -> list[int]:
        """Returns each label's index among the categories, or a negative code if it is missing or unknown."""
        return categories.codes_of(labels, self.categories, self.ignores_case)

    @property
    def periods(self) -> list[float]:
        """The length of each cycle, in days."""
        return [_CYCLES[name] for name in self.cycles]

    @property
    def bounds(self) -> tuple[float, float]:
        """The limits to which values are clipped: the training range, widened by half on each side."""
        if not self.quantiles:
            return -np.inf, np.inf
        low, high = self.quantiles[0], self.quantiles[-1]
        return low - (high - low) / 2, high + (high - low) / 2

    @property
    def middle_year(self) -> float | None:
        """The year near which a two-digit year is placed. It is None until the dates have been read."""
        if self.quantiles:
            return 1970 + sum(self.bounds) / 2 / YEAR
        return 2018.5 if self.date_format else None


@dataclass
class Parser:
    """Parses cells, by the user's settings and the decimal mark that the file shows."""

    decimal: str | None = None
    is_decimal_stated: bool = False
    date_format: str | None = None
    missing: Sequence[str] = ()
    separator: str | None = None  # of the file in which `decimal` was found

    def columns(self, cells: Cells, names: Iterable[Any], setting: str) -> list[Column]:
        """Returns the named columns. `setting` is what the error blames if one is absent."""
        return [Column(cells, cells.key(name, setting), self.missing, self.date_format) for name in names]

    def for_file(self, columns: Sequence[Column]) -> "Parser":
        """Returns a parser with the decimal mark that these columns show. A comma in any of them decides.

        If they show none, the mark of the last file holds only if that had the same separator.
        """
        separator = columns[0].cells.separator
        if self.is_decimal_stated:
            return replace(self, separator=separator)
        marks = set()
        for column in columns:
            if not ("point" in marks and column.is_plain):  # a plain column could only show a point again
                marks.add(column.decimal_mark())
        usual = self.decimal if separator in (None, self.separator) else None
        shown = "comma" if "comma" in marks else "point" if "point" in marks else None
        return replace(self, decimal=shown or usual, separator=separator)

    def values(self, column: Column, field: Field) -> np.ndarray:
        """Returns numbers, days since 1970, or category indices. NaN is missing, and -1 an unknown category.

        A date field that has no format yet is given the one that is found.
        """
        if field.kind == "number":
            return column.numbers(self.decimal, self.is_decimal_stated)
        if field.kind == "label":
            return column.truths()
        if field.kind == "category":
            codes, labels = column.labels()
            known = np.array([*field.codes_of(labels), categories.MISSING_CODE])
            return np.where(known == categories.MISSING_CODE, np.nan, known.clip(-1))[codes]
        days, spelling = column.days(field.date_format, field.middle_year)
        field.date_format = field.date_format or spelling
        return days


class Stated(NamedTuple):
    """What the user has said of a column."""

    is_wanted: bool  # it is named in data.features or data.numeric
    is_numeric: bool
    is_categorical: bool
    ignores_case: bool


@dataclass
class Fitting:
    """Makes a field of each column, from the training rows."""

    parser: Parser
    rows: np.ndarray
    targets: np.ndarray  # of those rows
    column_count: int

    def field(self, column: Column, stated: Stated) -> Field | None:
        """Returns the column's field, or None if the column is left out, as an identifier or an empty one is."""
        is_quantity = not column.is_codes() and (column.is_dates() or column.is_numeric())
        if stated.is_numeric or (is_quantity and not stated.is_categorical):
            return self._quantity(column, stated)
        return self._category(column, stated)

    def _quantity(self, column: Column, stated: Stated) -> Field | None:
        field = Field(column.name, "date" if column.is_dates() and not stated.is_numeric else "number")
        everywhere = self.parser.values(column, field)
        values = everywhere[self.rows]
        if not stated.is_wanted and field.kind == "number" and self._is_identifier(column, everywhere):
            return _leave_out(column, "it numbers the rows. To use it, name it in data.numeric")
        present = values[~np.isnan(values)]
        if not len(present):
            return _leave_out(column, "it has no values")
        bins = max(1, min(_MOST_BINS, int(len(present) ** 0.5), _BINS_OF_ALL_COLUMNS // self.column_count))
        lower, field.mean, upper, *field.quantiles = np.quantile(
            present, [0.25, 0.5, 0.75, *np.linspace(0, 1, bins + 1)]
        ).tolist()
        field.scale = (upper - lower) / _NORMAL_QUARTILES or _spread_beside(field.mean, present)
        field.has_gaps = len(present) < len(values)
        if field.kind == "date" and len(moments := np.unique(present)) > 1:
            field.cycles = _cycles_shown_by(moments)
        return field

    def _is_identifier(self, column: Column, values: np.ndarray) -> bool:
        """Returns whether the column's values are distinct whole numbers, and its name is an identifier's.

        A counter of another name is kept. But if the target follows it, the file may just be sorted by the target, so
        the user is asked.
        """
        if len(values) < _FEW and not column.name.startswith("unnamed "):
            return False
        if not all((part % 1 == 0).all() for part in (values[:_FEW], values)):
            return False
        is_years = 1500 < values.min() < values.max() < 2200 and not column.words.endswith("id")
        if NAMES_A_TIME.search(column.words) or len(np.unique(values)) < len(values):
            return False
        if _NAMES_AN_ID.search(column.words) and not (is_years and column.words in ("index", "unnamed_1")):
            return True
        is_counting = np.median(np.diff(values)) == 1 and (np.diff(values) > 0).all()
        if is_counting and not is_years and self.column_count > 1 and moves_gradually(self.targets):
            raise Unclear(
                f"The column '{column.name}' counts the rows, and the target follows it.",
                Choice("ignore", [column.name], "if it is a row number, which would give the answer away"),
                Choice("numeric", [column.name], "if it is a measurement"),
            )
        return False

    def _category(self, column: Column, stated: Stated) -> Field | None:
        # A file that has empty cells for what is missing may mean something else by NA.
        has_empty_cells = bool((column.labels()[0][self.rows] < 0).any())
        counts, has_gaps = categories.tally(column, self.rows, keeps_na=has_empty_cells)
        if not counts.keys() - set(MISSING):
            return None if column.name.startswith("unnamed ") else _leave_out(column, "it has no values")
        if not stated.is_categorical:
            words = [
                label for label in counts if not is_number(label.replace(",", ".")) and label not in MISSING
            ]
            if 0 < 4 * len(words) < len(counts) and not column.is_codes():
                is_word = np.isin(column.text.to_numpy(zero_copy_only=False), words)
                column.refuse_cells(is_word, "is not a number, as the column's other values are.")
            unique = sum(count == 1 for count in counts.values())
            if unique > max(0 if column.name.startswith("unnamed ") else _FEW, counts.total() / 2):
                with_units = [label for label in counts if _HAS_A_UNIT.fullmatch(label)]
                if 2 * len(with_units) > len(counts):
                    is_measured = np.isin(column.text.to_numpy(zero_copy_only=False), with_units)
                    column.refuse_cells(is_measured, "is a number with a unit, which belongs in the header.")
                return _leave_out(
                    column,
                    "most of its values occur only once, as identifiers and texts do. To use it, name it in "
                    "data.categorical, or in data.text for a pretrained model",
                )
        if len(counts) > MOST_CATEGORIES:
            raise Unclear(
                f"The column '{column.name}' has {len(counts):,} categories, and the limit is {MOST_CATEGORIES:,}.",
                Choice("ignore", [column.name], "to train without it"),
            )
        names = categories.with_case_settled(column.name, counts, stated.is_categorical, stated.ignores_case)
        field = Field(
            column.name, "category", has_gaps=has_gaps, categories=names, ignores_case=stated.ignores_case
        )
        others = sorted(set(column.labels()[1]) - set(names))
        field.spellings = list(compress(others, (code >= 0 for code in field.codes_of(others))))
        return field


def _cycles_shown_by(moments: np.ndarray) -> list[str]:
    """Returns the cycles that the dates go round more than once, and meet at several phases.

    Monthly dates get no weekly cycle, since their weekday says nothing.
    """
    shown = [
        name
        for name, days in _CYCLES.items()
        if np.ptp(moments) > 1.5 * days and len(np.unique(np.round(moments / days * 24) % 24)) > 2
    ]
    return [name for name in shown if name != "week" or np.diff(moments).min() < 28]


def _spread_beside(usual: float, values: np.ndarray) -> float:
    """Returns a scale for a column that is mostly one value, such as 0: the others' median distance from it."""
    return float(np.median(np.abs(values[values != usual] - usual))) if (values != usual).any() else 1.0


def steps_between(targets: np.ndarray) -> np.ndarray:
    """Returns how far each target is from the next: a squared difference, or for classes whether they differ."""
    return np.diff(targets.astype(np.float64)) ** 2 if targets.dtype.kind == "f" else np.diff(targets) != 0


def step_by_chance(targets: np.ndarray) -> float:
    """Returns the mean that `steps_between` would have if the rows were shuffled."""
    if targets.dtype.kind == "f":
        return 2 * float(targets.astype(np.float64).var())
    return 1 - float(((np.bincount(targets) / len(targets)) ** 2).sum())


def moves_gradually(targets: np.ndarray) -> bool:
    """Returns whether neighbouring targets are much more alike than chance would make them."""
    return bool(steps_between(targets).mean() < 0.5 * step_by_chance(targets))


def _leave_out(column: Column, why: str) -> Field | None:
    log.warning("Data: the column '%s' is left out: %s.", column.name, why)
    return None


def describe(field: Field) -> str:
    """Returns a field's kind and its range or categories, for the log."""
    if field.kind == "category":
        what = f"{len(field.categories):,} categories: {categories.some_of(field.categories)}"
    elif field.kind == "date":
        what = f"dates as {field.date_format}" + "".join(
            f", with the time of {name}" for name in field.cycles
        )
    elif field.quantiles:
        what = f"numbers from {field.quantiles[0]:.6g} to {field.quantiles[-1]:.6g}, median {field.mean:.6g}"
    elif field.kind == "label":
        what = f"a label, which {field.mean:.0%} of the rows have"
    else:
        what = f"numbers, mean {field.mean:.6g}, deviation {field.scale:.4g}"
    return what + "; some missing" * field.has_gaps
