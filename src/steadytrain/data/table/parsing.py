"""From a column of text to numbers, dates or labels. A cell that does not fit is named; nothing ambiguous is guessed."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadytrain.data.table.cells import Cells
from steadytrain.errors import UsageError

_MISSING = ("", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "Null")
_MISSING_NUMBER = ("None", "none")  # as a category, it means something
_NULL = pa.scalar(None, pa.string())
_SAMPLE = 1000  # cells that decide what a column is meant to be

_SPACES = "[ \u00a0\u202f'\u2019]"
_NUMBER = (
    r"^[-+\x{{2212}}]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?$"
)
_NUMBERS = {
    "point": _NUMBER.format(mark=r"\.", group=f"(?:,|{_SPACES})"),
    "comma": _NUMBER.format(mark=",", group=rf"(?:\.|{_SPACES})"),
}
_AMOUNT = r"^[-+(]?[$€£¥]? ?-?\d[\d.,]*\s?[%$€£¥]?\)?$"

_DATE = (
    r"^(?:\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(?:\d\d)?"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4})(?:$|[ T])"
)
_DAYS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%b %d %Y",
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
ISO = "ISO 8601"
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")  # quotes and dashes


@dataclass
class Column:
    """One column of some rows."""

    cells: Cells
    key: str
    missing: Sequence[str] = ()  # beside the usual spellings

    def __post_init__(self) -> None:
        self.name, self._values = self.cells.names[self.key], self.cells.columns[self.key]
        kind = self._values.type
        self.is_typed = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if not (self.is_typed or pa.types.is_string(kind)):
            raise UsageError(
                f"The column '{self.name}' holds {kind}, not numbers or text. Put it in data.ignore."
            )

    @cached_property
    def text(self) -> Any:
        return self._values.cast(pa.string()).fill_null("") if self.is_typed else self._values

    def _present(self, text: Any, *more_missing: str) -> Any:
        """With null for each missing value."""
        return pc.if_else(pc.is_in(text, _array_of(*_MISSING, *more_missing, *self.missing)), _NULL, text)

    @cached_property
    def sample(self) -> Any:
        """Cells that are not missing, from all over the column."""
        rows = np.arange(0, len(self._values), max(1, len(self._values) // _SAMPLE))
        spread = self._values.take(rows).cast(pa.string()).fill_null("")
        if len(found := self._present(spread, *_MISSING_NUMBER).drop_null()) >= min(len(rows), _SAMPLE // 10):
            return found
        return self._present(self.text, *_MISSING_NUMBER).drop_null()[:_SAMPLE]

    # Arrow compiles a pattern anew at each call, and a table may have many thousands of columns.
    # So these cheap questions come first, and settle most columns.

    @cached_property
    def is_plain(self) -> bool:
        """Whether it has only finite numbers as a program writes them, and perhaps gaps."""
        if self.is_typed:
            return True
        if not self._has_digits:
            return False
        try:
            numbers = self._present(self.text, *_MISSING_NUMBER).cast(pa.float64())
        except pa.ArrowInvalid:
            return False
        return bool(pc.all(pc.is_finite(numbers)).as_py())

    @cached_property
    def _is_whole(self) -> bool:
        """Whether it is plain, and no cell has a decimal mark."""
        return self.is_plain and not _any(self.text, "[.]")

    @cached_property
    def _has_digits(self) -> bool:
        return _any(self.text, "[0-9]")

    def _mostly(self, *patterns: str) -> bool:
        return self._has_digits and 2 * _matches(self.sample, "|".join(patterns)).sum() > len(self.sample)

    def is_numeric(self) -> bool:
        return self.is_plain or self._mostly(*_NUMBERS.values(), _AMOUNT)

    def is_dates(self) -> bool:
        return not self.is_plain and self._mostly(_DATE)

    def is_codes(self) -> bool:
        """Such as postcodes, whose leading zeros show that they are no quantities."""
        return bool(
            not self.is_typed
            and _any(self.text, r"^0\d\d")
            and _any(self.sample, r"^0\d\d")
            and _matches(self.sample, r"^\d+$").all()
        )

    def decimal_mark(self) -> str | None:
        """The one that its cells show, if they do."""
        if self.is_typed or self._is_whole or not self.is_numeric() or self.is_dates():
            return None
        fitting = [mark for mark, pattern in _NUMBERS.items() if _matches(self.sample, pattern).all()]
        return fitting[0] if len(fitting) == 1 else None

    def refuse(self, is_wrong: np.ndarray, problem: str) -> NoReturn:
        row, others = int(is_wrong.argmax()), int(is_wrong.sum()) - 1
        cell = self.text[row].as_py()[:80]
        more = f" It is the first of {others + 1:,} such cells." if others else ""
        raise UsageError(f"{self.cells.place(row)}, column '{self.name}': {cell!r} {problem}{more}")

    def numbers(self, usual_mark: str | None, is_stated: bool = False) -> np.ndarray:
        """NaN where one is missing. `usual_mark` decides what the cells leave open, or everything if it is stated."""
        if self.is_typed:
            numbers = self._values.cast(pa.float64(), safe=False)
        else:
            numbers = self._parsed(self._present(self.text, *_MISSING_NUMBER), usual_mark, is_stated)
        values = numbers.to_numpy(zero_copy_only=False)
        if placeholders := [float(one) for one in self.missing if is_number(one)]:
            values = np.where(np.isin(values, placeholders), np.nan, values)
        if (too_large := np.abs(values) > np.finfo(np.float32).max).any():
            self.refuse(too_large, "is not a finite number. Mend it, or leave the cell empty.")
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
        marks = [usual_mark] if is_stated and usual_mark else list(_NUMBERS)
        wrong = {mark: ~_matches(text, _NUMBERS[mark], if_null=True) for mark in marks}
        mark = min(wrong, key=lambda one: (wrong[one].sum(), one != (usual_mark or "point")))
        if wrong[mark].any():
            self.refuse(
                wrong[mark],
                f"is not a number{f' with a decimal {mark}' if is_stated else ''}. Mend it; or add it to data.missing, "
                "or the column to data.categorical or data.ignore.",
            )
        is_open = usual_mark is None and not (wrong["comma"].any() or wrong["point"].any())
        if is_open and (has_mark := _matches(text, doubtful)).any():
            self.refuse(
                has_mark,
                "could have a decimal mark or a thousands separator. "
                "Set data.decimal (in predict, --decimal) to comma or point.",
            )
        text = pc.replace_substring_regex(text, f"{_SPACES}|{',' if mark == 'point' else '[.]'}", "")
        return pc.replace_substring(pc.replace_substring(text, ",", "."), "\u2212", "-").cast(pa.float64())

    def days(self, stated: str | None, usual: str | None = None) -> tuple[np.ndarray, str]:
        """Since 1970, with NaN where one is missing; and the format."""
        text = self._present(self.text, *_MISSING_NUMBER)
        is_present = ~text.is_null().to_numpy(zero_copy_only=False)
        formats = [stated] if stated else self._likely_formats(usual)
        read = {one: _days(text, one) for one in formats}
        wrong = {one: np.isnan(days) & is_present for one, days in read.items()}
        best, *others = sorted(read, key=lambda one: wrong[one].sum())
        if wrong[best].any():
            self.refuse(
                wrong[best],
                f"is not a date as {best}. Mend it, set data.date_format, or put the column in data.ignore.",
            )
        for other in others if best != usual else ():
            if not wrong[other].any() and (differs := (read[other] != read[best]) & is_present).any():
                self.refuse(
                    differs, f"could be {best} or {other}. Say which, as in \"data.date_format='{best}'\"."
                )
        return read[best], best

    def _likely_formats(self, usual: str | None) -> list[str]:
        short_year = self._mostly(r"^\d\d?[-/. ]\w+[-/. ]\d\d(?:$|[ T])")
        days = [one.replace("%Y", "%y") for one in _DAYS if not one.startswith("%Y")] if short_year else _DAYS
        formats = [*([usual] if usual else ()), ISO, *(day + time for day in days for time in _TIMES)]
        fits = {one: np.isfinite(_days(self.sample[:100], one)).sum() for one in formats}
        most = max(fits.values())
        return [one for one, count in fits.items() if count == most][: 4 if most else 1]

    def labels(self) -> tuple[np.ndarray, list[str]]:
        """Each cell's index among the distinct values, or -1 where it is missing; and those values."""
        text = self._present(self.text)
        distinct = pc.unique(text).drop_null()
        return pc.index_in(text, distinct).fill_null(-1).to_numpy(), distinct.to_pylist()


def label_key(label: str) -> str:
    """The same for spellings that mean the same. Short codes, such as 'a' and 'A', keep their case."""
    if is_number(label) and float(label).is_integer() and not re.match(r"0\d", label) and len(label) < 16:
        return str(int(float(label)))
    label = " ".join(unicodedata.normalize("NFKC", label).translate(_STRAIGHT).split())
    return label.casefold().removesuffix(".") if len(label) > 2 or label.casefold() == "no" else label


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+(\.\d*)?", text, re.ASCII) is not None


def _matches(text: Any, pattern: str, if_null: bool = False) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(if_null).to_numpy(zero_copy_only=False)


def _any(text: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


@cache
def _array_of(*texts: str) -> Any:
    return pa.array(texts)


def _days(text: Any, spelling: str) -> np.ndarray:
    """NaN for a cell that is missing or does not fit."""
    if spelling != ISO:
        times = pc.strptime(text, spelling, "s", error_is_null=True)
    else:
        # Filled out to one form: a midnight where there is no time, and UTC where there is no zone.
        parts = r"^(\d{4}-\d\d-\d\d)[ T]?(\d\d:\d\d)?(:\d\d)?(?:\.\d+)? ?(Z|UTC|[-+]\d\d:?\d\d)?$"
        text = pc.replace_substring_regex(text, parts, r"\1 \2|\3|\4")
        for empty, filler in (" [|]", " 00:00|"), ("[|][|]", "|:00|"), ("[|](Z|UTC)?$", "+0000"), ("[|]", ""):
            text = pc.replace_substring_regex(text, empty, filler)
        times = pc.strptime(text, "%Y-%m-%d %H:%M:%S%z", "s", error_is_null=True)
    return times.cast(pa.int64()).to_numpy(zero_copy_only=False) / 86_400
