"""Finds which of a table's rows are copies, belong to one group, or form a series in time, for the split."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from steadytrain.data.cut import Rows, keys_for_copies
from steadytrain.data.row_keys import chance_of_a_copy, keys_of, mixed
from steadytrain.data.splitting import times_of_texts
from steadytrain.data.table.categories import label_key
from steadytrain.data.table.choices import offering, override
from steadytrain.data.table.fields import (
    NAMES_A_TIME,
    Field,
    Parser,
    moves_gradually,
    step_by_chance,
    steps_between,
)
from steadytrain.data.table.parsing import MISSING, Column
from steadytrain.errors import UsageError

_WHO = (
    "patient|subject|subj|participant|person|individual|user|customer|client|member|student|employee|speaker|author"
    "|writer|player|driver|donor|animal|mouse|household|family|session|device|machine"
)
_NAMES_A_PERSON = re.compile(rf"(^|_)({_WHO})(_?(id|no|nr|num|number|code|name))?$")
_NAMES_A_THING = re.compile(r"(^|_)(id|uuid|guid|[psu]id|mrn|name|email)$")
_NAMES_A_COUNTER = re.compile(r"(^|_)(id|index|idx|uuid|no|nr|row|unnamed)($|_)")
_SERIAL_NUMBER = re.compile(r"[A-Za-z]+[-_ ]?[0-9]{2,}|[-0-9a-fA-F]{8,}")
_MANY = 20  # values; a column with fewer is an ordinary category unless its name says otherwise


class Values:
    """A column's parsed values, and a key for each cell that does not depend on how the file spells it."""

    def __init__(self, column: Column, parser: Parser) -> None:
        self.column, self.words, self._parser = column, column.words, parser
        self.is_dates = column.is_dates()
        self.numbers: np.ndarray | None = None  # NaN where one is missing
        with suppress(UsageError):  # it may be a column that the model does not read
            self.numbers = self._as_numbers()
        if self.numbers is not None:
            self.is_missing = np.isnan(self.numbers)
            self.numbers = np.where(self.is_missing, np.nan, self.numbers + 0.0)  # one NaN, and one zero
            self.keys = self.numbers.view(np.uint64)
        else:
            codes, labels = column.labels()
            meant = ["" if label in MISSING else label_key(label) for label in (*labels, "")]
            self.is_missing, self.keys = (np.array(meant, object) == "")[codes], keys_of(meant)[codes]

    def _as_numbers(self) -> np.ndarray | None:
        if self.column.is_codes() or not (self.is_dates or self.column.is_numeric()):
            return None
        return self._parser.values(
            self.column, Field(self.column.name, "date" if self.is_dates else "number")
        )

    @cached_property
    def is_discrete(self) -> bool:
        """Whether the column holds text or whole numbers, and not dates or fractions."""
        if self.numbers is None or self.is_dates:
            return self.numbers is None
        # The first few values settle most columns quickly.
        return not any((part % 1 > 0).any() for part in (self.numbers[:_MANY], self.numbers))

    @cached_property
    def distinct(self) -> int:
        """The number of different values, not counting missing ones."""
        return len(np.unique(self.keys[~self.is_missing]))

    @property
    def numbers_the_rows(self) -> bool:
        """Whether the column is a counter or an identifier, in which even the copies of a row differ."""
        if not self.is_discrete or self.distinct < max(2, 0.9 * len(self.keys)):
            return False
        is_counting = (
            self.numbers is not None
            and np.nanmax(self.numbers) - np.nanmin(self.numbers) < 1.1 * self.distinct
        )
        return bool(is_counting or _NAMES_A_COUNTER.search(self.words))

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Returns the times of the given rows, for data.time. It refuses a row that has none."""
        if (is_lacking := self.is_missing & np.isin(np.arange(len(self.keys)), rows)).any():
            self.column.refuse(
                is_lacking, "is no time, and data.time needs one for each row. Mend or delete it."
            )
        if (numbers := self._as_numbers() if self.numbers is None else self.numbers) is not None:
            return numbers[rows]
        return times_of_texts(
            self.column.text.take(rows).to_pylist(), lambda at: self.column.cells.place(rows[at])
        )


def rows_of(
    columns: Sequence[Values], inputs: Sequence[Values], chosen: np.ndarray, targets: np.ndarray
) -> Rows:
    """Returns the keys and classes by which the `chosen` rows are split. `targets` are those of the chosen rows."""

    def keys_from(compared: Sequence[Values]) -> np.ndarray:
        chance = chance_of_a_copy((values.keys[chosen] for values in compared), len(chosen))
        return keys_for_copies(keys_of_rows(compared, chosen), chance, targets)

    contents = [values for values in columns if not values.numbers_the_rows]
    whole = keys_from(contents) if len(contents) > len(inputs) else None
    return Rows(
        keys_from(inputs), None if targets.dtype.kind == "f" else targets, whole=whole, targets=targets
    )


def keys_of_rows(columns: Iterable[Values], chosen: np.ndarray) -> np.ndarray:
    """Returns a key for each chosen row's contents. The order of the columns and empty cells do not affect it."""
    keys = np.zeros(len(chosen), np.uint64)
    for values in columns:
        keys += mixed(values.keys[chosen], keys_of([values.column.key])) * ~values.is_missing[chosen]
    return keys


def find_groups(columns: Iterable[Values], rows: np.ndarray, targets: np.ndarray) -> Values | None:
    """Returns a column whose repeated values seem to name people or things, if any. `rows` must hold no copies."""
    for values in (values for values in columns if values.is_discrete):
        present = rows[~values.is_missing[rows]]
        count = len(np.unique(values.keys[present]))
        if count > 0.9 * len(present) or 2 * len(present) < len(rows):
            continue
        if (count >= 5 and _NAMES_A_PERSON.search(values.words)) or (
            count >= 10 and _NAMES_A_THING.search(values.words)
        ):
            return values
        if count >= _MANY and _gives_target_away(values, present, targets):
            return values
        if count >= max(_MANY, len(present) ** 0.5) and _has_serial_numbers(values):
            return values
    return None


def _has_serial_numbers(values: Values) -> bool:
    """Returns whether the cells are all of one length, and look like P017 or like long hexadecimal numbers."""
    cells = values.column.sample[:200].to_pylist() if values.numbers is None else [""]
    return len(set(map(len, cells))) == 1 and all(map(_SERIAL_NUMBER.fullmatch, cells))


def _gives_target_away(values: Values, rows: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether rows of one value share a target, while neighbouring values, unlike a quantity's, do not."""
    rows = rows[np.argsort((values.keys if values.numbers is None else values.numbers)[rows], kind="stable")]
    steps, is_same_value = steps_between(targets[rows]), np.diff(values.keys[rows]) == 0
    by_chance = step_by_chance(targets[rows])
    if is_same_value.sum() < _MANY:
        return False
    return bool(
        steps[is_same_value].mean() < 0.1 * by_chance and steps[~is_same_value].mean() > 0.5 * by_chance
    )


def find_time(columns: Collection[Values], rows: np.ndarray, targets: np.ndarray) -> Values | None:
    """Returns a column along which the rows are a series, if any: evenly spaced, or with a gradual target."""
    for values in columns:
        if values.numbers is None or not (values.is_dates or NAMES_A_TIME.search(values.words)):
            continue
        present = rows[~values.is_missing[rows]]
        times = values.numbers[present]
        if values.words == "year" and _has_a_row_a_month(times, present, columns):
            return values
        distinct, rows_at = np.unique(times, return_counts=True)
        if len(gaps := np.diff(distinct)) < _MANY // 2:
            continue
        is_in_order = max((np.diff(times) >= 0).mean(), (np.diff(times) <= 0).mean()) > 0.9
        is_even = (np.abs(gaps / np.median(gaps) - 1) < 0.15).mean() > 0.6
        is_even &= (rows_at == np.median(rows_at)).mean() > 0.6  # as records are taken, unlike events
        is_gradual = moves_gradually(targets[present[np.argsort(times, kind="stable")]])
        # A number named so may be a duration or an hour of the day, and then the file is not in its order.
        if (is_in_order and (is_even or is_gradual)) or (values.is_dates and is_gradual):
            return values
    return None


def _has_a_row_a_month(years: np.ndarray, rows: np.ndarray, columns: Iterable[Values]) -> bool:
    parts = (values.keys[rows] for values in columns if values.words in ("month", "quarter", "week"))
    return len(rows) >= _MANY and any(
        len(np.unique(mixed(part, years.view(np.uint64)))) == len(rows) for part in parts
    )


def refuse_ambiguous(path: Path, group: Values | None, time: Values | None) -> NoReturn:
    """Raises the error that asks for data.group or data.time, naming the columns that seem to relate the rows."""
    findings, choices = [], []
    if group:
        findings.append(
            f"'{group.column.name}' has {group.distinct:,} values in {len(group.keys):,} rows, and seems to name people or things"
        )
        choices.append((override("group", group.column.name), "to score on ones that training has never met"))
    if time:
        findings.append(f"the rows seem to be a series in '{time.column.name}'")
        choices.append((override("time", time.column.name), "to score on the latest rows, as a forecast is"))
    unrelated = " ".join(f"data.{key}=false" for key, found in (("group", group), ("time", time)) if found)
    choices.append((unrelated, "to hold rows out one by one, if new rows will lie among these"))
    raise UsageError(
        offering(
            f"In {path}, {'; and '.join(findings)}. "
            "If rows were held out one by one, training would see their close relatives, and the score might be far too good.",
            choices,
        )
    )
