"""A generated translation task: dates as people write them, to ISO 8601."""

import datetime
import hashlib
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from steadytrain.contracts.settings import Count
from steadytrain.data.text.parallel_text import SentencePairs
from steadytrain.errors import UsageError

# Spelt out here, because strftime's names follow the locale.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_FORMS = (
    "{day} {month} {year}",
    "{month} {day}, {year}",
    "{weekday}, {month} {ordinal} {year}",
    "{weekday:.3} {day} {month:.3} {year}",
    "the {ordinal} of {month}, {year}",
    "{day:02}.{number:02}.{year}",
    "{number}/{day}/{year}",
    "{day:02}-{month:.3}-{year}",
)
_DAYS = range(datetime.date(1900, 1, 1).toordinal(), datetime.date(2100, 1, 1).toordinal())


@dataclass(kw_only=True)
class Dates(SentencePairs):
    """Generated pairs of a written date and its ISO form. No date is in two splits, and the seed has no effect."""

    train_size: Count = 10_000
    held_out_size: Count = 1000

    def _fingerprints(self) -> dict[str, str]:
        train, held_out = self.train_size, self.held_out_size
        if train + 2 * held_out > len(_DAYS):
            raise UsageError(f"data.train_size and the held-out splits may have {len(_DAYS)} dates in all.")
        draw = random.Random(0)
        pairs = [_pair(day, draw) for day in draw.sample(_DAYS, train + 2 * held_out)]
        self._splits = {"train": pairs[:train], "valid": pairs[train:-held_out], "test": pairs[-held_out:]}
        return {
            split: hashlib.sha256(repr(part).encode()).hexdigest() for split, part in self._splits.items()
        }

    def _pairs(self) -> Mapping[str, Iterable[tuple[str, str]]]:
        return self._splits


def _pair(ordinal: int, draw: random.Random) -> tuple[str, str]:
    date = datetime.date.fromordinal(ordinal)
    ending = "th" if date.day in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(date.day % 10, "th")
    written = draw.choice(_FORMS).format(
        day=date.day,
        ordinal=f"{date.day}{ending}",
        number=date.month,
        month=_MONTHS[date.month - 1],
        weekday=_WEEKDAYS[date.weekday()],
        year=date.year,
    )
    return draw.choice((written, written, written.lower(), written.upper())), date.isoformat()
