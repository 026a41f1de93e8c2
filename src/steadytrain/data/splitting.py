"""Which samples are held out, and how often training draws each of the others."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from steadytrain.contracts.settings import Fraction, Natural, Rule
from steadytrain.data.cut import HELD_OUT, TRAIN, UNUSED, Cut, Labels, Rows, Source, cut_by_key, cut_by_time
from steadytrain.data.earlier_run import CUT_SETTINGS, EarlierRun
from steadytrain.data.streams import Order
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import derive_seed

log = logging.getLogger(__name__)

Folds = Annotated[int, Rule(lambda value: value >= 2, "at least 2")]


@dataclass(kw_only=True)
class Splitting:
    """The settings and logic for holding rows out and sampling, shared by datasets, tables and image folders.

    docs/data.md explains the settings.
    """

    valid_fraction: Fraction | None = None
    folds: Folds | None = None
    fold: Natural | None = None
    split_seed: Natural | None = None
    group: str | Literal[False] | None = None
    time: str | Literal[False] | None = None
    allow_overlap: bool = False
    sampler: Literal["balanced", "weighted", "weights"] | None = None

    earlier: EarlierRun | None = field(default=None, init=False)  # set before `prepare`
    _record: Cut | None = field(default=None, init=False)

    @property
    def is_new_run(self) -> bool:
        """Whether the run is new, not resumed. A resumed run skips the checks that could refuse a new one."""
        return not (self.earlier and self.earlier.is_own)

    def checksums(self) -> dict[str, str]:
        """Returns each split's checksum. That of "train" shows whether an earlier run had the same data."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Writes the record of the cut, if there is one, into the run's data folder."""
        if self._record:
            self._record.save(folder)

    def _cut(self, source: Source, has_valid: bool, usual_fraction: float = 0.0) -> dict[str, np.ndarray]:
        """Returns the indices of "train" and "valid", in order; or nothing, if all the samples are for training."""
        fraction = usual_fraction if self.valid_fraction is None else self.valid_fraction
        self._check_cut(has_valid, fraction)
        if has_valid or not (fraction or self.folds or usual_fraction):
            return {}
        earlier = self.earlier
        own = earlier.cut if earlier and earlier.is_own else None
        if own and (len(own.sides), int(own.sample)) == (source.size, source.sample()):
            sides, self._record = own.sides, own
        elif earlier and earlier.is_own and not own:
            sides = earlier.sides_by_index(source, usual_fraction)
        else:
            rows = source.rows()
            sides = self._new_sides(rows, fraction) if fraction or self.folds else np.full(source.size, TRAIN)
            if earlier and HELD_OUT in sides and (earlier.is_own or not self.allow_overlap):
                before = earlier.sides_of(rows, source, self.checksums().get("train"), usual_fraction)
                settings = {key: getattr(self, key) for key in CUT_SETTINGS}
                sides = earlier.hand_down(rows, before, sides, settings, usual_fraction)
            self._record = Cut.of(rows, sides, source.sample(), earlier.cut if earlier else None)
        if HELD_OUT not in sides:
            return {}
        self._report_cut(sides)
        return {"train": np.flatnonzero(sides == TRAIN), "valid": np.flatnonzero(sides == HELD_OUT)}

    def _check_cut(self, has_valid: bool, fraction: float) -> None:
        if self.folds and self.valid_fraction is not None:
            raise UsageError("data.folds and data.valid_fraction exclude each other. Keep one.")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise UsageError(
                f"data.fold counts from 0, so {self.fold} needs data.folds of at least {max(2, self.fold + 1)}."
            )
        given = [key for key in CUT_SETTINGS if getattr(self, key)]
        if has_valid and given:
            raise UsageError(
                f"data.{given[0]} would have no effect: the data has a validation set of its own."
            )
        if (self.group or self.time) and not (fraction or self.folds):
            raise UsageError(
                f"data.{given[-1]} says how to hold rows out, so it needs data.valid_fraction or data.folds."
            )
        if self.time and self.split_seed:
            raise UsageError("data.split_seed would have no effect: data.time holds out the latest rows.")

    def _new_sides(self, rows: Rows, fraction: float) -> np.ndarray:
        folds, fold, size = self.folds, self.fold or 0, len(rows.keys)
        if rows.times is not None:  # the first fold too needs rows before it
            start, end = ((fold + 1) / (folds + 1), (fold + 2) / (folds + 1)) if folds else (1 - fraction, 1)
            sides, units = cut_by_time(rows, start, end), len(np.unique(rows.times))
        else:
            seed = derive_seed(self.split_seed or 0, "split")
            sides = cut_by_key(rows, seed, fraction, folds and min(folds, size + 1), fold)
            units = len(rows.units[0])
        is_too_few = units < folds if folds else size * fraction < 0.5
        if is_too_few or TRAIN not in sides or HELD_OUT not in sides:
            if self.group and self.time:
                raise UsageError(
                    "With both data.group and data.time, the groups that begin last are held out, but here too few begin "
                    "later than the others. Keep data.time to forecast for these groups, or data.group to score on new ones."
                )
            kind = "times" if rows.times is not None else "groups" if self.group else "different samples"
            key = "data.folds" if folds else "data.valid_fraction"
            raise UsageError(
                f"Too little data: {units:,} {kind} leave one side of the split empty. Change {key}."
            )
        return sides

    def _report_cut(self, sides: np.ndarray) -> None:
        how = [f"fold {self.fold or 0} of {self.folds}"] if self.folds else []
        how += [f"the latest by '{self.time}'"] if self.time else []
        how += [f"whole groups by '{self.group}'"] if self.group else []
        later = (sides == UNUSED).sum()
        log.info(
            "Data: %s of %s samples are held out%s.%s",
            f"{(sides == HELD_OUT).sum():,}",
            f"{len(sides):,}",
            f": {', '.join(how)}" if how else "",
            f" Another {later:,} are too late to train on, and are not used." if later else "",
        )

    def _training_order(
        self,
        size: int,
        rows: np.ndarray | None,
        labels: Labels,
        weights: Any,
        seed: int,
        shuffle: bool = True,
    ) -> Order:
        """Returns the training order of `rows`, or of all. `labels` and `weights` cover all `size` samples."""
        if self.sampler is None:
            return Order(size, rows, seed if shuffle else None)
        if not shuffle:
            raise UsageError("data.sampler draws at random, so it needs data.shuffle=true.")
        chosen = slice(None) if rows is None else rows
        if self.sampler != "balanced":
            return Order(size, rows, seed, _checked(weights, size, chosen))
        if (classes := labels()) is None:
            raise UsageError(
                "data.sampler=balanced needs a class for each sample, as in a dataset's `targets` attribute. "
                "For weights, use data.sampler=weighted."
            )
        _, inverse, counts = np.unique(classes[chosen], return_inverse=True, return_counts=True)
        return Order(size, rows, seed, 1 / counts[inverse])


def _checked(weights: Any, size: int, chosen: Any) -> np.ndarray:
    if weights is None:
        raise UsageError(
            "data.sampler=weighted needs a dataset's `weights` attribute, or a table's data.weights."
        )
    weights = np.asarray(weights, np.float64)
    if weights.shape != (size,):
        raise UsageError(
            f"data.sampler needs one weight for each of the {size} samples, not {weights.shape}."
        )
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UsageError(
            f"data.sampler: sample {wrong[0]} has a weight of {weights[wrong[0]]}, not 0 or more."
        )
    if not weights[chosen].any():
        raise UsageError("data.sampler: every training sample has a weight of 0.")
    return weights[chosen]


def times_of_texts(texts: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
    """Returns each text's rank in time. Only a single number, or a date with its year first, has a certain order.

    Any other text is a `UsageError`, in which `place` describes its index.
    """
    numbers = {text: tuple(map(int, re.findall("[0-9]{1,30}", text))) for text in set(texts)}
    for at, text in enumerate(texts):
        is_year_first = re.fullmatch(r"[0-9]{4,}([-/._: TQWZ+]+[0-9]+)*Z?", text)
        if not (is_year_first or re.fullmatch(r"[^0-9]*[0-9]+", text)):
            raise UsageError(
                f"data.time: {place(at)} has {text[:40]!r}, which is not a number, or a date with its year first."
            )
    ranks = {moment: rank for rank, moment in enumerate(sorted(set(numbers.values())))}
    return np.array([ranks[numbers[text]] for text in texts], np.float64)
