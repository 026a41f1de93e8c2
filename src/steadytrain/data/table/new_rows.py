"""The rows that `steadytrain predict` is given, read as the run read its own."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from steadytrain.data.predicting import Unlabelled
from steadytrain.data.table.batches import Features, Texts
from steadytrain.data.table.cells import Cells
from steadytrain.data.table.choices import Unclear
from steadytrain.data.table.fields import Parser
from steadytrain.data.table.reading import TableFile
from steadytrain.data.table.schema import Schema
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

# The settings that `predict` has as flags.
_SETTINGS = ("encoding", "sheet", "columns", "decimal", "date_format", "missing")
_TOO_MANY_GAPS = 20  # rows without any value, even in a column that had gaps in training


class NewRows:
    """Reads a file of rows to predict. `flags` say how it is spelt; the run's own settings fill in the rest."""

    def __init__(
        self,
        file: TableFile,
        schema: Schema,
        inputs_of: Callable[[Cells, Parser], Features | Texts],
        flags: Mapping[str, Any],
    ) -> None:
        if not file.path.is_file():
            raise UsageError(f"This run predicts the rows of a table, and {file.path} is not a file.")
        # data.sheet and data.decimal describe the run's own files, so they do not bind this one.
        layout: dict[str, Any] = {"sheet": None} | {
            key: flags[key] for key in flags.keys() & {"encoding", "sheet", "columns"}
        }
        self._file, self._features, self._inputs_of = replace(file, **layout), schema.features, inputs_of
        self._parser = replace(
            schema.parser,
            decimal=flags.get("decimal", schema.parser.decimal),
            is_decimal_stated="decimal" in flags,
            date_format=flags.get("date_format", schema.parser.date_format),
            missing=[*schema.parser.missing, *flags.get("missing", ())],
        )
        self._may_be_empty = "allow_empty" in flags
        self._novelties = Counter[tuple[str, str]]()

    def batches(self, size: int) -> Iterator[Unlabelled]:
        """Yields the rows in batches of at most `size`, and then warns of values unlike those of training."""
        try:
            if not self._may_be_empty:
                self._refuse_empty_columns()
            for cells in self._file.parts():
                inputs = self._inputs_of(cells, self._parser)
                if isinstance(inputs, Features):
                    self._count_novelties(inputs.values)
                shown = {cells.names[key]: column.to_pylist() for key, column in cells.columns.items()}
                for start in range(0, len(cells), size):
                    repeated = {name: column[start : start + size] for name, column in shown.items()}
                    yield Unlabelled(inputs[np.arange(start, min(start + size, len(cells)))], repeated)
        except Unclear as error:
            raise error.with_flags(_SETTINGS) from error.__cause__
        for (name, what), count in (+self._novelties).items():
            log.warning("In '%s', %s rows have %s.", name, f"{count:,}", what)

    def _refuse_empty_columns(self) -> None:
        """Refuses a feature that has no values, before any prediction is written.

        It reads on only while some column is still empty.
        """
        empty, rows = list(range(len(self._features))), 0
        for cells in self._file.parts() if empty else ():
            inputs, rows = self._inputs_of(cells, self._parser), rows + len(cells)
            assert isinstance(inputs, Features)
            if not (empty := [at for at in empty if np.isnan(inputs.values[:, at]).all()]):
                return
        for field in (self._features[at] for at in empty):
            if not field.has_gaps or rows >= _TOO_MANY_GAPS:
                raise UsageError(
                    f"The column '{field.name}' of {self._file.path} has no values, though the model was trained with them. "
                    "Fill it in; or to predict without it, add --allow-empty."
                )

    def _count_novelties(self, values: np.ndarray) -> None:
        for field, column in zip(self._features, values.T, strict=True):
            if field.kind == "category":
                found = {"a category that the run does not know": column < 0}
            else:
                low, high = field.bounds
                found = {
                    "a value far beyond those of training, which counts as a nearer one": (column < low)
                    | (column > high)
                }
            if not field.has_gaps:
                found["no value, though training always had one"] = np.isnan(column)
            self._novelties.update({(field.name, what): int(where.sum()) for what, where in found.items()})
