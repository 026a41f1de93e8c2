"""Cuts rows into a training and a held-out side, and records the cut so that trained rows stay in training.

A row's side follows from its key (see row_keys.py), not from its position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np

from steadytrain.data.row_keys import content_key, keys_of, mixed, told_apart
from steadytrain.files.io import replacing

TRAIN, HELD_OUT, UNUSED = 0, 1, 2

# Returns each sample's class, or None if there are no classes. It is a function because they may be slow to find.
Labels = Callable[[], np.ndarray | None]

_SLACK = 0.2  # the fraction by which a class may miss its fair share of a split before rows are moved
_LIKELY = 0.4  # the chance of a copy from which equal rows are taken to be separate events


@dataclass
class Rows:
    """The keys, classes, groups and times that decide a cut. Each array has a value for each row."""

    keys: np.ndarray  # the same for copies of a row
    classes: np.ndarray | None = None
    groups: np.ndarray | None = None  # the key of each row's group
    times: np.ndarray | None = None
    # Keys that also cover what the model is not shown, so that the choice of inputs moves no row.
    whole: np.ndarray | None = None
    aliases: Sequence[np.ndarray] = ()  # further keys, by which a later run can know a row again
    targets: np.ndarray | None = None  # default: the classes

    @cached_property
    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the units, and each row's index among them. A unit is a group, or a row with its copies."""
        return np.unique(self.keys if self.groups is None else self.groups, return_inverse=True)

    @property
    def all_keys(self) -> np.ndarray:
        """Every key by which a row can be recognised, as a (kinds of key, rows) array."""
        return np.stack(
            [keys for keys in (self.keys, self.whole, self.groups, *self.aliases) if keys is not None]
        )

    @property
    def without_copies(self) -> np.ndarray:
        """The index of the first of each set of equal rows."""
        return np.sort(np.unique(self.keys if self.whole is None else self.whole, return_index=True)[1])

    def with_companions(self, is_chosen: np.ndarray) -> np.ndarray:
        """Returns a mask of the chosen rows and of all other rows in their units."""
        return np.isin(self.units[1], self.units[1][is_chosen])

    def keys_of_targets(self, count: int) -> list[int]:
        """Returns a key of the first `count` targets in order, and one of all targets sorted; or zeros if unknown."""
        targets = self.classes if self.targets is None else self.targets
        return [0, 0] if targets is None else [content_key(targets[:count]), content_key(np.sort(targets))]


@dataclass
class Source:
    """The rows that are to be cut. They may be slow to read, so each function is called only if it is needed."""

    size: int
    classes: Labels
    rows: Callable[[], Rows]
    sample: Callable[[], int] = int  # for `Cut.sample`, where no checksum covers the rows
    # Takes the data folder of a run that saved no `Cut`, and returns the keys of its held-out rows, if it lists them.
    held_out_in: Callable[[Path], np.ndarray | None] = lambda folder: None


def keys_for_copies(inputs: np.ndarray, chance_of_a_copy: float, targets: np.ndarray | None) -> np.ndarray:
    """Returns `Rows.keys`: the keys of the model's `inputs`, made distinct if copies are likely to be chance.

    Where there are few possible inputs, new data will repeat them too. Keeping those rows together would score the
    model on nothing but inputs that it has never met.
    """
    if chance_of_a_copy < _LIKELY:
        return inputs
    return told_apart(inputs if targets is None else mixed(inputs, keys_of(targets)))


def cut_by_key(rows: Rows, seed: int, fraction: float, folds: int | None, fold: int) -> np.ndarray:
    """Returns each row's side. One `fold` is held out if there are `folds`, or else a `fraction` of the rows.

    Each unit gets a place between 0 and 1 from its key. That alone would decide, and no other row would matter; but
    where chance has left a class far from its share, the units nearest to an edge cross it.
    """
    unit_keys, unit_of = rows.units
    least = np.full(len(unit_keys), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(
        least, unit_of, next(keys for keys in (rows.groups, rows.whole, rows.keys) if keys is not None)
    )
    places, sizes = mixed(least, seed) / 2.0**64, np.bincount(unit_of)
    for strata in _strata(rows), np.zeros(len(unit_keys), np.uint64):
        parts, order = np.empty(len(unit_keys), np.int64), np.lexsort((places, strata))
        for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            rounding = float(mixed(strata[members[:1]], seed)[0] / 2.0**64)
            if folds:
                parts[members] = _folds_of(places[members], folds, rounding)
            else:
                is_alone = len(members) == len(order)
                parts[members] = ~_fraction_of(places[members], sizes[members], fraction, rounding, is_alone)
        if len(np.unique(parts)) == (folds or 2):  # or else the classes are too small to fill each part
            break
    return np.where(parts[unit_of] == fold, HELD_OUT, TRAIN)


def _strata(rows: Rows) -> np.ndarray:
    """Returns a key for each unit's rarest class, which is the one that most needs its share."""
    unit_keys, unit_of = rows.units
    if rows.classes is None:
        return np.zeros(len(unit_keys), np.uint64)
    names, class_of, counts = np.unique(rows.classes, return_inverse=True, return_counts=True)
    by_rarity = np.argsort(counts, kind="stable")
    rarest = np.full(len(unit_keys), len(names))
    np.minimum.at(rarest, unit_of, np.argsort(by_rarity)[class_of])
    return keys_of(names)[by_rarity[rarest]]


def _folds_of(places: np.ndarray, folds: int, rounding: float) -> np.ndarray:
    """Returns the fold of each of a class's units, which come in the order of their places."""
    count, edges = len(places), np.arange(1, folds) / folds
    fair, slack = np.floor(edges * count + rounding), np.floor(_SLACK / 2 * count / folds)
    ends = np.clip(np.searchsorted(places, edges), fair - slack, fair + slack)
    return np.searchsorted(ends, np.arange(count), side="right")


def _fraction_of(
    places: np.ndarray, sizes: np.ndarray, fraction: float, rounding: float, is_alone: bool
) -> np.ndarray:
    """Returns which of a class's units are held out. They are sorted by place, and `sizes` counts their rows."""
    is_held, fair = places < fraction, fraction * sizes.sum()
    slack = _SLACK * min(fair, sizes.sum() - fair)
    if abs(sizes[is_held].sum() - fair) <= slack:
        return is_held
    enough, held = np.clip(sizes[is_held].sum(), fair - slack, fair + slack), 0
    is_held[:] = False
    for at, size in enumerate(sizes.tolist()):
        if held < enough and held + size <= fair + slack:
            is_held[at], held = True, held + size
    # Whole units may not add up to the share. Then chance decides on one more, but a class never loses its last.
    if held < fair - slack and len(left := np.flatnonzero(~is_held)) > 1:
        smallest = left[sizes[left].argmin()]
        is_held[smallest] = (is_alone and not held) or rounding < (fair - held) / sizes[smallest]
    return is_held


def cut_by_time(rows: Rows, start: float, end: float) -> np.ndarray:
    """Returns each row's side. Rows from the quantile `start` to `end` of time are held out; no later row trains."""
    assert rows.times is not None
    times = begun = rows.times
    if rows.groups is not None:  # a group goes by its first row
        first = np.full(len(rows.units[0]), np.inf)
        np.minimum.at(first, rows.units[1], times)
        begun = first[rows.units[1]]
    moments, counts = np.unique(begun, return_counts=True)
    before = np.append(0, np.cumsum(counts)) / len(times)
    # Rows of one moment stay together, so each edge goes to the nearest gap between two moments.
    first_held = max(1, min(int(np.abs(before - start).argmin()), len(moments) - 1))
    first_later = int(np.abs(before - end).argmin())
    since, until = np.append(moments, np.inf)[[first_held, first_later]]
    return np.select([times < since, (since <= begun) & (begun < until)], [TRAIN, HELD_OUT], UNUSED)


@dataclass
class Cut:
    """The record of a run's cut, saved as data/cut.npz. The names of the fields are part of the disk format."""

    sides: np.ndarray  # by a row's index
    trained: np.ndarray  # the keys of all that this run, and those that it started from, have trained on
    held_out: np.ndarray
    targets: np.ndarray  # `Rows.keys_of_targets`
    sample: np.ndarray  # the key of a few rows, by which a resume sees that the indices still mean the same

    @classmethod
    def of(cls, rows: Rows, sides: np.ndarray, sample: int, earlier: "Cut | None") -> "Cut":
        """Returns the record of these `sides`. What an `earlier` cut has trained on counts as trained on here too."""
        keys = rows.all_keys
        trained = np.union1d(keys[:, sides == TRAIN], earlier.trained if earlier else keys[0, :0])
        marks = (np.array(key, np.uint64) for key in (rows.keys_of_targets(len(sides)), sample))
        return cls(sides.astype(np.int8), trained, np.unique(keys[:, sides == HELD_OUT]), *marks)

    @classmethod
    def of_a_few(cls, keys: Sequence[int]) -> "Cut":
        """Returns a record without `sides`, for a run that trains on all its rows and has read only a few `keys`."""
        nothing = np.zeros(0, np.uint64)
        return cls(np.zeros(0, np.int8), np.array(keys, np.uint64), nothing, nothing, nothing)

    @classmethod
    def load(cls, folder: Path) -> "Cut | None":
        """Returns the cut that is saved in a run's data folder, or None if there is none."""
        if not (folder / "cut.npz").exists():
            return None
        with np.load(folder / "cut.npz") as saved:
            return cls(*(saved[field.name] for field in fields(cls)))

    def save(self, folder: Path) -> None:
        """Writes the cut into a run's data folder, atomically."""
        with replacing(folder / "cut.npz") as temporary, open(temporary, "wb") as file:
            np.savez(file, **vars(self))

    def sides_of(self, rows: Rows) -> np.ndarray:
        """Returns the side that each row had in this cut: UNUSED if it is new, and TRAIN if it may have trained."""
        keys, count = rows.all_keys, len(self.sides)
        sides = np.select(
            [np.isin(keys, side_keys).any(0) for side_keys in (self.trained, self.held_out)],
            [TRAIN, HELD_OUT],
            UNUSED,
        )
        # A row that was corrected, or is now scaled otherwise, has another key. It is known by its place.
        in_order, in_any_order = np.array(rows.keys_of_targets(count), np.uint64)
        known = (sides != UNUSED).sum()
        is_related = known >= 0.1 * min(count, len(sides))
        if count <= len(sides) and in_order == self.targets[0] and (in_order or not is_related):
            sides[:count] = np.where(sides[:count] == UNUSED, self.sides, sides[:count])
        is_related |= bool(in_any_order) and in_any_order == self.targets[1]
        # If it has also moved, it looks new. So no row counts as new while a trained one is missing, unless its group or
        # its time shows that it is.
        is_vouched_for = known and (rows.groups is not None or rows.times is not None)
        if is_related and not is_vouched_for and (sides == TRAIN).sum() < (self.sides == TRAIN).sum():
            sides[sides == UNUSED] = TRAIN
        return sides
