"""Carries an earlier run's cut over to a resumed or new run, so that no row that was trained on is scored."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.data.cut import HELD_OUT, TRAIN, UNUSED, Cut, Labels, Rows, Source
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

CUT_SETTINGS = ("valid_fraction", "folds", "fold", "split_seed", "group", "time")


@dataclass
class EarlierRun:
    """The run whose cut must be respected: this run as it began, if it is resumed, or the run of `init_from`."""

    folder: Path  # its data folder
    is_own: bool  # it is this run, being resumed
    settings: Mapping[str, Any]  # its config's `data`
    checksum: str | None  # of its training data
    has_same_class: bool  # its training dataset has the same class as this run's
    has_same_arguments: bool  # and the same arguments too
    # For a run that saved no `Cut`: marks its held-out rows, given the row count, classes and default fraction.
    was_held_out: Callable[[int, Labels, float], np.ndarray]

    @cached_property
    def cut(self) -> Cut | None:
        """The cut that the run saved, or None if it saved none."""
        return Cut.load(self.folder)

    def sides_by_index(self, source: Source, usual_fraction: float) -> np.ndarray:
        """Returns each row's side in a run that saved no `Cut`, assuming that the rows are the same and in order."""
        return np.where(self.was_held_out(source.size, source.classes, usual_fraction), HELD_OUT, TRAIN)

    def sides_of(self, rows: Rows, source: Source, checksum: str | None, usual_fraction: float) -> np.ndarray:
        """Returns the side that each row had in that run: UNUSED if it is new, and TRAIN if it may have trained."""
        if self.cut and len(self.cut.sides):
            return self.cut.sides_of(rows)
        if self.cut and np.isin(self.cut.trained, rows.keys).mean() >= 0.5:
            return np.full(source.size, TRAIN)
        if self.has_same_class and self.checksum == checksum:
            return self.sides_by_index(source, usual_fraction)
        keys = source.held_out_in(self.folder)
        if keys is not None and (was_held_out := np.isin(rows.all_keys, keys).sum(0) > 0).any():
            return np.where(was_held_out, HELD_OUT, TRAIN)
        return np.full(source.size, TRAIN if self.has_same_arguments else UNUSED)

    def hand_down(
        self,
        rows: Rows,
        before: np.ndarray,
        wanted: np.ndarray,
        settings: Mapping[str, Any],
        usual_fraction: float,
    ) -> np.ndarray:
        """Returns the `wanted` sides, corrected by the sides `before` so that no trained row is held out.

        Held-out rows stay held out, unless the cut is by time or its `settings` have changed. Raises `UsageError` if
        too few rows are left to hold out.
        """
        if (before == UNUSED).all():
            return wanted
        had = {key: self.settings.get(key) or 0 for key in CUT_SETTINGS}
        if self.settings.get("valid_fraction") is None and not had["folds"]:
            had["valid_fraction"] = usual_fraction
        changed = [key for key in CUT_SETTINGS if settings[key] not in (None, had[key])]
        # Without the grouping, the new rows of a held-out group would be trained on.
        if not (settings["group"] or settings["time"]):
            changed += [key for key in ("group", "time") if had[key]]

        sides, was_trained = wanted.copy(), rows.with_companions(before == TRAIN)
        if rows.times is not None:
            last_trained = rows.times[before == TRAIN].max(initial=-np.inf)
            was_trained |= rows.with_companions(rows.times <= last_trained)
        elif not changed:
            sides[rows.with_companions(before == HELD_OUT)] = HELD_OUT
        sides[was_trained & (sides == HELD_OUT)] = TRAIN if rows.times is None else UNUSED

        # A cut that was asked for by name, such as another fold, must be that cut or none.
        least = (0.9 if changed else 0.3) * (wanted == HELD_OUT).sum()
        if (sides == HELD_OUT).sum() >= least and TRAIN in sides:
            log.info("Data: the rows that %s has trained on are not held out.", self.folder.parent)
            return sides
        if self.is_own:
            raise UsageError(
                "The data has changed since this run began. Put the original back, or choose another run_dir."
            )
        named = (key for key in CUT_SETTINGS if key in changed or self.settings.get(key))
        its_cut = " ".join(f"data.{key}={_as_override(key, had)}" for key in named)
        raise UsageError(
            f"{self.folder.parent} has trained on {(was_trained & (wanted == HELD_OUT)).sum():,} of the "
            f"{(wanted == HELD_OUT).sum():,} rows that would be held out, as far as can be told by their content, their group, or their place and target.\n"
            + (f"Either cut as it did, with {its_cut}; or give" if changed and HELD_OUT in before else "Give")
            + " a validation set of new rows, or train without init_from. If they are other rows after all, or are to be scored anyway, add data.allow_overlap=true."
        )


def _as_override(key: str, settings: Mapping[str, Any]) -> str:
    if settings[key] or key == "split_seed" or (key == "fold" and settings["folds"]):
        return str(settings[key])
    return "false" if key in ("group", "time") else "null"
