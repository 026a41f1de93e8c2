"""All that is fitted to a table. A saved schema serves wherever it fits, since some weights were trained on it."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from steadytrain.data.labels import classes_to_use
from steadytrain.data.table import fields
from steadytrain.data.table.cells import Cells, key_of
from steadytrain.data.table.fields import Field, Parser
from steadytrain.data.table.parsing import Column, label_key

log = logging.getLogger(__name__)


@dataclass
class Schema:
    """The target is fitted first, since the split depends on it; and the rest on the rows that are left to training."""

    parser: Parser
    target: Field
    features: Sequence[Field] = ()

    @property
    def has_classes(self) -> bool:
        return self.target.kind == "category"

    def fit_classes(self, tables: Collection[Cells], is_stated: bool, saved: "Schema | None") -> None:
        found = fields.class_names(list(map(self.target_column, tables)), self.parser, is_stated)
        before = saved.target.categories if saved and self._has_target_of(saved) else []
        self.target.categories = classes_to_use(found, before, label_key)

    def fit_scale(self, targets: np.ndarray, saved: "Schema | None") -> None:
        if saved and self._has_target_of(saved):
            self.target = saved.target
        else:
            self.target = fields.standardised(self.target, targets)

    def _has_target_of(self, other: "Schema") -> bool:
        return (key_of(self.target.name), self.target.kind) == (key_of(other.target.name), other.target.kind)

    def take_features(self, fitted: Sequence[Field], saved: "Schema | None") -> None:
        before = saved.features if saved else ()
        are_the_same = {key_of(one.name) for one in before} == {key_of(one.name) for one in fitted}
        self.features = before if are_the_same else fitted
        if before and not are_the_same:
            log.warning(
                "Data: these are not the columns that the first weights had, so they are fitted anew."
            )

    def target_column(self, cells: Cells) -> Column:
        return self.parser.columns(cells, [self.target.name], "data.target")[0]

    def targets(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Each row's, and the rows that have one."""
        column = self.target_column(cells)
        if self.has_classes:
            targets = self.parser.codes(column, self.target).astype(np.int64)
        else:
            targets = self.parser.for_file([column]).quantities(column, self.target).astype(np.float32)
            if _ends_in_total(targets):
                log.warning("Data: %s is a total, and is left out.", cells.place(len(cells) - 1))
                targets[-1] = np.nan
        if (lacking := targets < 0 if self.has_classes else np.isnan(targets)).any():
            count, first = f"{lacking.sum():,}", cells.place(int(lacking.argmax()))
            log.warning(
                "Data: %s rows without a '%s' are left out, the first at %s.", count, column.name, first
            )
        return targets, np.flatnonzero(~lacking)

    def describe(self) -> list[str]:
        lines = [f"{field.name}: {fields.describe(field)}" for field in self.features]
        lines.append(f"{self.target.name}, the target: {fields.describe(self.target)}")
        return lines + ["numbers have decimal commas"] * (self.parser.decimal == "comma")

    def to_json(self) -> dict[str, Any]:
        features = list(map(asdict, self.features))
        marks = {"decimal": self.parser.decimal, "separator": self.parser.separator}
        return {"features": features, "target": asdict(self.target), **marks}

    @classmethod
    def from_json(cls, saved: dict[str, Any], parser: Parser) -> "Schema":
        features = [Field(**one) for one in saved["features"]]
        parser = replace(parser, decimal=saved["decimal"], separator=saved["separator"])
        return cls(parser, Field(**saved["target"]), features)


def _ends_in_total(targets: np.ndarray) -> bool:
    """Only where chance cannot be the cause: of several values, none negative."""
    others = np.nan_to_num(targets[:-1]).astype(np.float64)
    is_telling = len(others) > 2 and others.min() >= 0 and targets[-1] > 2 * others.max()
    return bool(is_telling and np.isclose(targets[-1], others.sum(), rtol=1e-4))
