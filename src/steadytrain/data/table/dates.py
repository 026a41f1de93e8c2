"""Recognises the formats of dates, and turns dates into days since 1970."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ISO, QUARTERS, WEEKS = "ISO 8601", "quarters", "weeks"  # the formats that strptime cannot spell
ISO_PARTS = r"^(\d{4}-\d\d-\d\d)[ T]?(\d\d:\d\d)?(:\d\d)?(?:\.\d+)? ?(Z|UTC|[-+]\d\d:?\d\d)?$"
# Each period's letter, as in 2024Q1 and 2024-W05, its pattern, and its length in days.
PERIODS = {
    QUARTERS: ("Q", r"^(?P<year>\d{4})[- ]?[Qq](?P<number>[1-4])$", 91),
    WEEKS: ("W", r"^(?P<year>\d{4})[- ]?[Ww](?P<number>[0-5]?\d)$", 7),
}
QUARTER_FIRST = r"^[Qq]([1-4])[- ](\d{4})$"
MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
YEAR = 365.2425

_MONTH_NUMBER, _MONTH_NAME = "(?:0?[1-9]|1[0-2])", f"(?i:(?:{'|'.join(name[:3] for name in MONTHS)})[a-z]*)"
LOOKS_LIKE_A_DATE = (
    r"^(?:\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(?:\d\d)?"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4})(?:$|[ T])"
    rf"|^(?:[12]\d{{3}}[-/M]{_MONTH_NUMBER}|{_MONTH_NUMBER}[-/][12]\d{{3}}"
    rf"|{_MONTH_NAME}[- ]\d\d(?:\d\d)?|\d{{4}}[- ]{_MONTH_NAME}|\d{{4}}[- ]?[QqWw]\d\d?)$|{QUARTER_FIRST}"
)
_DAYS = "%Y-%m-%d|%Y/%m/%d|%Y.%m.%d|%d.%m.%Y|%d/%m/%Y|%m/%d/%Y|%d-%m-%Y|%m-%d-%Y|%d %b %Y|%d-%b-%Y|%b %d, %Y|%b %d %Y"
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_BY_MONTH = ("%Y-%m", "%Y/%m", "%YM%m", "%m/%Y", "%m-%Y", "%b %Y", "%b-%Y", "%Y %b", "%Y-%b")
FORMATS = (ISO, *(day + time for day in _DAYS.split("|") for time in _TIMES), *_BY_MONTH, *PERIODS)


def has_year_first(spelling: str | None) -> bool:
    """Returns whether a date format begins with a year of four digits."""
    return spelling is not None and (spelling == ISO or spelling.startswith("%Y"))


def is_a_season(text: str) -> bool:
    """Returns whether the text names two years in a row, as 2010-11 does."""
    match = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def formats_after(usual: str | None) -> list[str]:
    """Returns the formats to try on a column that had `usual` in training: all that do not swap day and month."""
    swapped = (
        {"%d": "%m.%d", "%m": "%d.%m"}.get(usual[:2]) if usual and "%m" in usual and "%d" in usual else None
    )
    kept = (spelling for spelling in FORMATS if not (swapped and re.match(swapped, spelling)))
    return list(dict.fromkeys([usual, *kept] if usual else kept))


def days_of(text: Any, spelling: str, near: float | None, takes_short_years: bool) -> np.ndarray:
    """Returns each cell's days since 1970 in the format `spelling`, or NaN if the cell is missing or does not fit.

    With `takes_short_years`, a year of two digits gets the century that brings it nearest to the year `near`.
    """
    times = _times(text, spelling)
    months = times.astype("M8[M]")
    years = np.where(np.isnat(times), np.nan, months.astype(np.int64) // 12 + 1970)
    is_short = (years < 100) | (("%y" in spelling) & ~np.isnat(times))  # strptime takes 23 for the year 23
    if takes_short_years and is_short.any():
        whole = years[years >= 1000] if "%y" not in spelling else years[:0]
        near = near or (float(np.median(whole)) if len(whole) else _middle_of(years[is_short] % 100))
        centuries = np.where(is_short, np.floor((near - years) / 100 + 0.5), 0).astype(np.int64)
        times, years = (months + 1200 * centuries) + (times - months), years + 100 * centuries
    return np.where(years >= 1000, times.astype(np.int64) / 86_400, np.nan)


def _middle_of(short_years: np.ndarray) -> float:
    """Returns the middle of the shortest span that holds these two-digit years, and ends between 1969 and 2068."""
    years = np.unique(short_years)
    gaps = np.diff(years, append=years[0] + 100)
    last = years[gaps.argmax()]
    return float(last + (2000 if last < 69 else 1900) - (100 - gaps.max()) / 2)


def _times(text: Any, spelling: str) -> np.ndarray:
    if spelling in PERIODS:
        _, pattern, days = PERIODS[spelling]
        parts = pc.extract_regex(pc.replace_substring_regex(text, QUARTER_FIRST, r"\2Q\1"), pattern)
        numbers = pc.struct_field(parts, "number").cast(pa.int64()).fill_null(1).to_numpy()
        return _times(pc.struct_field(parts, "year"), "%Y") + (numbers - 1) * np.timedelta64(days, "D")
    if spelling == ISO:
        # Filled out to one form: a midnight where there is no time, and UTC where there is no zone.
        text, spelling = pc.replace_substring_regex(text, ISO_PARTS, r"\1 \2|\3|\4"), "%Y-%m-%d %H:%M:%S%z"
        for empty, filler in (" [|]", " 00:00|"), ("[|][|]", "|:00|"), ("[|](Z|UTC)?$", "+0000"), ("[|]", ""):
            text = pc.replace_substring_regex(text, empty, filler)
    else:  # to strptime a space may be none, which would make Jan 2001 the 20th, in the year 01
        text, spelling = pc.replace_substring_regex(text, " +", "|"), spelling.replace(" ", "|")
    times = pc.strptime(text, spelling, "s", error_is_null=True)
    return times.cast(pa.timestamp("s")).to_numpy(zero_copy_only=False)
