"""Parses a column of text as numbers, dates or labels. It names a cell that does not fit, and never guesses."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadytrain.data.table import dates
from steadytrain.data.table.cells import Cells
from steadytrain.data.table.choices import Choice, Unclear

MISSING = ("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "Null")
MISSING_NUMBER = ("None", "none")  # as a category, it means something
_NULL = pa.scalar(None, pa.string())
_SAMPLE = 1000  # cells that decide what a column is meant to be

SPACES = "[ \u00a0\u202f'\u2019]"
_NUMBER = (
    r"^[-+\x{{2212}}]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?$"
)
NUMBERS = {
    "point": _NUMBER.format(mark=r"\.", group=f"(?:,|{SPACES})"),
    "comma": _NUMBER.format(mark=",", group=rf"(?:\.|{SPACES})"),
}
_AMOUNT = r"^[-+(]?[$€£¥]? ?-?\d[\d.,]*\s?[%$€£¥]?\)?$"
_SERIAL = r"^[A-Za-z][\w./ -]*\d$"  # such as PC 17599
_TRUTHS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), 1.0) | dict.fromkeys(
    ("0", "0.0", "0,0", "false", "no"), 0.0
)
_PLACEHOLDERS = 5  # more kinds of odd cells than these are no spellings of a missing value


@dataclass
class Column:
    """One column of `Cells`, with the tests of what it holds and a parser for each kind of value."""

    cells: Cells
    key: str
    missing: Sequence[str] = ()  # beside the usual spellings
    date_format: str | None = None  # if the user has stated one

    def __post_init__(self) -> None:
        self.name, self._values = self.cells.names[self.key], self.cells.columns[self.key]
        kind = self._values.type
        self.is_typed = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if not (self.is_typed or pa.types.is_string(kind)):
            raise Unclear(
                f"The column '{self.name}' holds lists, objects or bytes, not numbers or text.",
                Choice("ignore", [self.name], "to train without it"),
            )

    @cached_property
    def words(self) -> str:
        """The column's name in snake case, such as passenger_id for PassengerId."""
        return re.sub(r"[\W_]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", self.name).lower()).strip("_")

    @cached_property
    def text(self) -> Any:
        """The cells as Arrow strings, even if the file stores numbers."""
        return self._values.cast(pa.string()).fill_null("") if self.is_typed else self._values

    def _present(self, text: Any) -> Any:
        """Returns the cells of a column of numbers or dates, with null for each missing value."""
        return pc.if_else(pc.is_in(text, _array_of(*MISSING, *MISSING_NUMBER, *self.missing)), _NULL, text)

    @cached_property
    def sample(self) -> Any:
        """About a thousand cells that are not missing, from all over the column if it has enough values."""
        rows = np.arange(0, len(self._values), max(1, len(self._values) // _SAMPLE))
        spread = self._values.take(rows).cast(pa.string()).fill_null("")
        if len(found := self._present(spread).drop_null()) >= min(len(rows), _SAMPLE // 10):
            return found
        return self._present(self.text).drop_null()[:_SAMPLE]

    # Arrow compiles a pattern anew at each call, and a table may have many thousands of columns.
    # So these cheap questions come first, and settle most columns.

    @cached_property
    def is_plain(self) -> bool:
        """Whether the column has only finite numbers as a program writes them, and perhaps missing values."""
        if self.is_typed:
            return True
        if not self._has_digits:
            return False
        try:
            numbers = self._present(self.text).cast(pa.float64())
        except pa.ArrowInvalid:
            return False
        return bool(pc.all(pc.is_finite(numbers)).as_py())

    @cached_property
    def _is_whole(self) -> bool:
        """Whether the column is plain, and no cell has a decimal mark."""
        return self.is_plain and not _any(self.text, "[.]")

    @cached_property
    def _has_digits(self) -> bool:
        return _any(self.text, "[0-9]")

    def _mostly(self, *patterns: str) -> bool:
        return self._has_digits and 2 * _matches(self.sample, "|".join(patterns)).sum() > len(self.sample)

    def is_numeric(self) -> bool:
        """Returns whether most cells look like numbers, or like amounts such as $5 and 12%."""
        return self.is_plain or self._mostly(*NUMBERS.values(), _AMOUNT)

    def is_dates(self) -> bool:
        """Returns whether most cells look like dates. Seasons, such as 2010-11, do not count."""
        if self._has_stated_format:
            return True
        if self.is_plain or not self._mostly(dates.LOOKS_LIKE_A_DATE):
            return False
        return not all(map(dates.is_a_season, self.sample.to_pylist()))

    @cached_property
    def _has_stated_format(self) -> bool:
        """Whether the cells fit data.date_format. A table may have other dates too, whose format is detected."""
        if not (self.date_format and self._has_digits and len(self.sample)):
            return False
        fits = np.isfinite(dates.days_of(self.sample, self.date_format, None, True))
        return bool(fits.mean() > (0.99 if self.is_plain else 0.5))

    def is_codes(self) -> bool:
        """Returns whether the numbers are codes: postcodes with leading zeros, or tickets, some with letters."""
        if self.is_typed or not self._has_digits or self._has_stated_format:
            return False
        if (
            _any(self.text, r"^0\d\d")
            and _any(self.sample, r"^0\d\d")
            and _matches(self.sample, r"^\d+$").all()
        ):
            return True
        if self.is_plain or not _matches(self.sample, r"^\d+$|^[A-Za-z]").all() or self.is_dates():
            return False
        return len(pc.unique(self.text.filter(_matches(self.text, _SERIAL)))) > _PLACEHOLDERS

    def decimal_mark(self) -> str | None:
        """Returns "point" or "comma" if the cells fit only that decimal mark, and otherwise None."""
        if self.is_typed or self._is_whole or not self.is_numeric() or self.is_dates():
            return None
        fitting = [mark for mark, pattern in NUMBERS.items() if _matches(self.sample, pattern).all()]
        return fitting[0] if len(fitting) == 1 else None

    def refuse(self, is_wrong: np.ndarray, problem: str, *choices: Choice) -> NoReturn:
        """Raises `Unclear`, with the place and the text of the first cell that `is_wrong` marks."""
        row, others = int(is_wrong.argmax()), int(is_wrong.sum()) - 1
        cell = self.text[row].as_py()[:80]
        more = f" It is the first of {others + 1:,} such cells." if others else ""
        raise Unclear(f"{self.cells.place(row)}, column '{self.name}': {cell!r} {problem}{more}", *choices)

    def refuse_cells(self, is_wrong: np.ndarray, problem: str, *choices: Choice) -> NoReturn:
        """Refuses cells that do not fit the rest of their column, and offers the usual ways around them."""
        odd = pc.unique(self.text.filter(is_wrong)).to_pylist()
        if len(odd) <= _PLACEHOLDERS and not (is_wrong.all() and odd[1:]):
            choices += (Choice("missing", odd, "if such a cell has no value"),)
        self.refuse(
            is_wrong,
            f"{problem} Mend it, if it is a slip.",
            *choices,
            Choice("categorical", [self.name], "if the column's values are categories"),
            Choice("ignore", [self.name], "to train without the column"),
        )

    def numbers(self, usual_mark: str | None, is_stated: bool = False) -> np.ndarray:
        """Returns the cells as float64, with NaN where one is missing.

        `usual_mark` is the decimal mark where the cells leave it open; or for all of them, if the user has stated it.
        """
        if self.is_typed:
            numbers = self._values.cast(pa.float64(), safe=False)
        else:
            numbers = self._parsed(self._present(self.text), usual_mark, is_stated)
        values = numbers.to_numpy(zero_copy_only=False)
        if placeholders := [float(spelling) for spelling in self.missing if is_number(spelling)]:
            values = np.where(np.isin(values, placeholders), np.nan, values)
        if (too_large := np.abs(values) > np.finfo(np.float32).max).any():
            self.refuse(too_large, "is not a finite number in float32. Mend it, or leave the cell empty.")
        return values

    def _parsed(self, text: Any, usual_mark: str | None, is_stated: bool) -> Any:
        # Semicolons are the separator of the countries that write 512.000 for half a million.
        doubtful = "[,.]" if self.cells.separator == ";" else ","
        if (
            usual_mark == "point"
            or self._is_whole
            or (usual_mark is None and not _any(self.sample, doubtful))
        ):
            with suppress(pa.ArrowInvalid):
                return text.cast(pa.float64())  # many times faster than what follows
        marks = [usual_mark] if is_stated and usual_mark else list(NUMBERS)
        wrong = {mark: ~_matches(text, NUMBERS[mark], if_null=True) for mark in marks}
        mark = min(wrong, key=lambda name: (wrong[name].sum(), name != (usual_mark or "point")))
        if wrong[mark].any():
            self.refuse_cells(
                wrong[mark], f"is not a number{f' with a decimal {mark}' if is_stated else ''}."
            )
        is_open = usual_mark is None and not (wrong["comma"].any() or wrong["point"].any())
        if is_open and (has_mark := _matches(text, doubtful)).any():
            self.refuse(
                has_mark,
                "could have a decimal mark or a thousands separator.",
                Choice("decimal", "point", "if 1.200 is a little over one"),
                Choice("decimal", "comma", "if 1,200 is"),
            )
        text = pc.replace_substring_regex(text, f"{SPACES}|{',' if mark == 'point' else '[.]'}", "")
        return pc.replace_substring(pc.replace_substring(text, ",", "."), "\u2212", "-").cast(pa.float64())

    def days(self, usual: str | None, middle_year: float | None) -> tuple[np.ndarray, str]:
        """Returns the days since 1970, with NaN for missing cells, and their format. `usual` is that of training."""
        text, stated = self._present(self.text), self.date_format if self._has_stated_format else None
        is_present = ~text.is_null().to_numpy(zero_copy_only=False)
        usual = usual and usual.replace("%y", "%Y")

        def read(cells: Any, spelling: str) -> np.ndarray:
            # 14/3/23 is taken to end with its year, unless that came first in training.
            may_be_short = bool(stated) or not dates.has_year_first(spelling) or dates.has_year_first(usual)
            return dates.days_of(cells, spelling, middle_year, may_be_short)

        def choice(spelling: str, meaning: str) -> Choice:
            return Choice("date_format", spelling, meaning, suits_training=usual is None)

        # Day and month are never swapped unasked: one slip, or one block of a long file, would decide for the rest.
        formats = [stated] if stated else dates.formats_after(usual)
        fits = {form: np.isfinite(read(self.sample[:100], form)).sum() for form in formats}
        likeliest = [form for form in formats if fits[form] == max(fits.values())][:4]
        found = {form: read(text, form) for form in likeliest}
        wrong = {form: np.isnan(days) & is_present for form, days in found.items()}
        best, *others = sorted(found, key=lambda form: wrong[form].sum())
        if wrong[best].any():
            fitting = (
                form
                for form in dates.FORMATS
                if not (np.isnan(read(text[:5000], form)) & is_present[:5000]).any()
            )
            spelling = next((form for form in fitting if form != best), None) if usual else None
            other = choice(
                spelling or "FORMAT",
                "if all are spelt so" if spelling else "with your own in the place of FORMAT, such as %Y%m%d",
            )
            self.refuse_cells(wrong[best], f"is not a date as {best}.", other)
        for other_format in others if best != usual or dates.has_year_first(usual) else ():
            differs = (found[other_format] != found[best]) & is_present
            if differs.any() and not wrong[other_format].any():
                days = {
                    form: np.datetime64(int(found[form][differs.argmax()] // 1), "D")
                    for form in (best, other_format)
                }
                self.refuse(
                    differs,
                    "can be read in two ways.",
                    *(choice(form, f"if it is {day}") for form, day in days.items()),
                )
        return found[best], best

    def labels(self) -> tuple[np.ndarray, list[str]]:
        """Returns each cell's index among the distinct values, and those values.

        The index is -1 for a cell that is empty or listed in data.missing.
        """
        distinct = pc.unique(self.text)
        distinct = distinct.filter(pc.invert(pc.is_in(distinct, _array_of("", *self.missing))))
        return pc.index_in(self.text, distinct).fill_null(-1).to_numpy(), distinct.to_pylist()

    def truths(self) -> np.ndarray:
        """Returns 0 or 1 for each cell of a label's column, and NaN where it is missing."""
        codes, labels = self.labels()
        known = [np.nan if label in MISSING else _TRUTHS.get(label.lower(), -1) for label in labels]
        if (is_wrong := (values := np.array([*known, np.nan])[codes]) == -1).any():
            choices = [Choice("task", "regression", "if the targets are quantities")] * self.is_numeric()
            self.refuse(is_wrong, "is not 0 or 1, as several targets must be to count as labels.", *choices)
        return values


def is_number(text: str) -> bool:
    """Returns whether the text is a plain decimal number, without an exponent or thousands separators."""
    return re.fullmatch(r"[-+]?\d+(\.\d*)?", text, re.ASCII) is not None


def _matches(text: Any, pattern: str, if_null: bool = False) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(if_null).to_numpy(zero_copy_only=False)


def _any(text: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


@cache
def _array_of(*texts: str) -> Any:
    return pa.array(texts)
