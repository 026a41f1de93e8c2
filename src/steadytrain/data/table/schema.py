"""All that is fitted to a table. A saved schema is reused wherever it fits, since weights were trained on it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from steadytrain.data.table import fields
from steadytrain.data.table.cells import Cells, key_of
from steadytrain.data.table.encoder import Encoder
from steadytrain.data.table.fields import Field, Parser
from steadytrain.data.table.parsing import Column

log = logging.getLogger(__name__)

_FOOTER_ROWS = 5


@dataclass
class Schema:
    """The fields of a table's targets and features, and the parser of its cells.

    The classes are fitted first, since the split depends on them. The rest is fitted on the training rows alone.
    """

    parser: Parser
    targets: Sequence[Field]  # one of classes, one or more of numbers, or several labels
    features: Sequence[Field] = ()

    @property
    def has_classes(self) -> bool:
        """Whether the target is a single column of classes."""
        return self.targets[0].kind == "category"

    @cached_property
    def encoder(self) -> Encoder:
        """The module that turns the features' values into inputs. It is cached, so set the features first."""
        return Encoder(self.features)

    def has_targets_of(self, other: "Schema") -> bool:
        """Returns whether both schemas have targets of the same names and kinds, in any order."""
        ours, theirs = (
            {(key_of(field.name), field.kind) for field in schema.targets} for schema in (self, other)
        )
        return ours == theirs

    def fit_scales(self, targets: np.ndarray) -> None:
        """Fits each target's mean and scale, and notes whether it is ever missing."""
        for field, values in zip(self.targets, targets.reshape(len(targets), -1).T, strict=True):
            if len(present := values[~np.isnan(values)].astype(np.float64)):
                field.mean, field.has_gaps = float(present.mean()), len(present) < len(values)
                field.scale = float(present.std()) if present.min() < present.max() else 1.0

    def take_features(self, fitted: Sequence[Field], saved: "Schema | None") -> None:
        """Sets the features to the saved schema's if those are the same columns, and otherwise to `fitted`."""
        before = saved.features if saved else ()
        are_the_same = {key_of(field.name) for field in before} == {key_of(field.name) for field in fitted}
        self.features = before if are_the_same else fitted
        if before and not are_the_same:
            log.warning(
                "Data: these are not the columns that the first weights had, so they are fitted anew."
            )

    def values_in(self, columns: Sequence[Column], parser: Parser | None = None) -> np.ndarray:
        """Returns what the encoder takes, from the features' columns."""
        parser = (parser or self.parser).for_file(columns)
        values = np.empty((len(columns[0].cells), len(columns)))
        for at, (column, field) in enumerate(zip(columns, self.features, strict=True)):
            values[:, at] = parser.values(column, field)
        return values

    def _target_values(self, cells: Cells) -> np.ndarray:
        columns = self.parser.columns(cells, (field.name for field in self.targets), "data.target")
        return np.column_stack(list(map(self.parser.for_file(columns).values, columns, self.targets)))

    def without_totals(self, cells: Cells) -> Cells:
        """Returns the rows without the footer, if the table ends in a row with a target's total."""
        if self.targets[0].kind != "number":
            return cells
        if (count := min(map(_rows_above_total, self._target_values(cells).T))) == len(cells):
            return cells
        log.warning("Data: %s begins the totals, which are left out.", cells.place(count))
        return cells.first(count)

    def targets_in(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's target, and the rows that have one. Of several targets, one that is missing is NaN."""
        targets = self._target_values(cells).astype(np.float32)
        lacking = (np.isnan(targets) | ((targets < 0) & self.has_classes)).all(1)
        if lacking.any():
            count, first = f"{lacking.sum():,}", cells.place(int(lacking.argmax()))
            log.warning(
                "Data: %s rows without a '%s' are left out, the first at %s.",
                count,
                self.targets[0].name,
                first,
            )
        if self.has_classes:
            targets = np.nan_to_num(targets, nan=-1).astype(np.int64)
        return targets if self.targets[1:] else targets[:, 0], np.flatnonzero(~lacking)

    def facts(self) -> dict[str, Any]:
        """Returns what a model and a task may ask about the targets."""
        first, names = self.targets[0], [field.name for field in self.targets]
        if self.has_classes:
            return {"output_size": len(first.categories), "class_names": first.categories}
        if len(names) == 1:
            return {"output_size": 1, "target_scaling": (first.mean, first.scale)}
        facts = {
            "output_size": len(names),
            "targets_with_gaps": [field.name for field in self.targets if field.has_gaps],
        }
        if first.kind == "label":
            return facts | {"label_names": names}
        scaling = [field.mean for field in self.targets], [field.scale for field in self.targets]
        return facts | {"target_scaling": scaling, "target_names": names}

    def describe(self) -> list[str]:
        """Returns a line for the log on each feature and target."""
        lines = [f"{field.name}: {fields.describe(field)}" for field in self.features]
        lines += [f"{field.name}, the target: {fields.describe(field)}" for field in self.targets]
        return lines + ["numbers have decimal commas"] * (self.parser.decimal == "comma")

    def to_json(self) -> dict[str, Any]:
        """Returns the schema as table.json stores it. A single target is stored as an object, not as a list."""
        features, targets = list(map(asdict, self.features)), list(map(asdict, self.targets))
        marks = {"decimal": self.parser.decimal, "separator": self.parser.separator}
        return {"features": features, "target": targets if targets[1:] else targets[0], **marks}

    @classmethod
    def from_json(cls, saved: dict[str, Any], parser: Parser) -> "Schema":
        """Rebuilds a schema from what `to_json` returned. `parser` gives the settings that are not saved."""
        targets = saved["target"] if isinstance(saved["target"], list) else [saved["target"]]
        parser = replace(parser, decimal=saved["decimal"], separator=saved["separator"])
        return cls(
            parser, [Field(**entry) for entry in targets], [Field(**entry) for entry in saved["features"]]
        )


def _rows_above_total(targets: np.ndarray) -> int:
    """Returns how many rows come before a footer with their total, or the number of rows if there is none.

    A sum counts only where chance cannot be the cause: it is of several values, and none is negative.
    """
    targets, start = np.nan_to_num(targets), max(3, len(targets) - _FOOTER_ROWS)
    if len(targets) <= start or targets.min() < 0:
        return len(targets)
    at = start + int(targets[start:].argmax())
    # A row such as the average may stand above the total, and is no part of it.
    misses = {count: abs(targets[:count].sum() - targets[at]) for count in range(at, start - 1, -1)}
    count = min(misses, key=misses.__getitem__)
    is_total = misses[count] <= 1e-4 * targets[at] and targets[at] > 2 * targets[:count].max()
    return count if is_total else len(targets)
