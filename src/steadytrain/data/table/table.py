"""`data=table`: the settings, the splits, and what a run keeps of them."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import Tensor

from steadytrain.contracts import Baseline, BatchStream, Data, Image, Shard
from steadytrain.contracts.settings import USUAL_HELD_OUT_SHARE, Count
from steadytrain.data import cut
from steadytrain.data.baselines import baseline_of
from steadytrain.data.labels import classes_to_use
from steadytrain.data.locating import chosen_names, file_checksums, listed
from steadytrain.data.predicting import Intake, Unlabelled
from steadytrain.data.row_keys import keys_of, mixed
from steadytrain.data.splitting import Splitting
from steadytrain.data.streams import HELD_OUT_SEED, Order, generator
from steadytrain.data.table import categories
from steadytrain.data.table.batches import Features, Rows, RowStream, Texts
from steadytrain.data.table.cells import Cells, NoSuchColumn, joined, key_of
from steadytrain.data.table.choices import Unclear
from steadytrain.data.table.fields import Field, Fitting, Parser, Stated
from steadytrain.data.table.identity import (
    Values,
    find_groups,
    find_time,
    keys_of_rows,
    refuse_ambiguous,
    rows_of,
)
from steadytrain.data.table.new_rows import NewRows
from steadytrain.data.table.parsing import Column
from steadytrain.data.table.reading import TableFile, find_tables, would_be_found
from steadytrain.data.table.schema import Schema
from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, replacing, write_json
from steadytrain.hardware.randomness import derive_seed

log = logging.getLogger(__name__)

Names = str | int | list[str | int] | None
_KEPT_BYTES = 64 * 2**20  # of a held-out split, in the run's folder
_COLUMNS_SHOWN = 100  # in the log
_USUAL_BATCH, _EXAMPLES = 256, 200  # rows that are scored at once, and on which an export is checked
_LINES_SOUGHT = 20_000  # A row's line is found by reading up to it, which takes too long for later ones.
_ROW = "row in source"  # the column that the kept rows gain


@dataclass(kw_only=True)
class Table(Splitting, Data):
    """Data from delimited text, Parquet, workbooks or JSON. conf/data/table.yaml explains the settings."""

    path: str | None = None
    files: Mapping[str, Any] | None = None
    sheet: str | int | None = None
    target: Names = None
    target_kind: Literal["class", "number"] = "class"
    features: Names = None
    ignore: Names = None
    text: Names = None
    max_length: Count | None = None
    weights: str | None = None
    columns: list[str | int] | None = None
    categorical: Names = None
    numeric: Names = None
    ignore_case: Names = None
    missing: Any = None
    decimal: Literal["point", "comma"] | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    batch_size: Count | None = 32
    eval_batch_size: Count | None = None
    pretrained: Any = None  # src/train.py passes it for model=hf

    domain = "samples"
    reads_subfolders = False

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        self._check_settings()
        with self._advising():
            self._prepare(self._read(), self._saved_schema(vocabulary_from))
        self._report()

    def _prepare(self, tables: dict[str, Cells], saved: Schema | None) -> None:
        train, features = tables["train"], self._feature_columns(tables["train"])
        # A run that has begun keeps what it fitted, whatever the rules have since become.
        own = None if self.is_new_run else saved
        self._schema = schema = own or self._with_targets(tables, features, saved)
        tables = {split: schema.without_totals(cells) for split, cells in tables.items()}
        if tables["train"] is not train:
            train, features = tables["train"], self._feature_columns(tables["train"])

        targets = {split: schema.targets_in(cells) for split, cells in tables.items()}
        values, labelled = targets["train"]
        leading = values if values.ndim == 1 else np.nan_to_num(values[:, 0])  # a cut goes by one target
        source = cut.Source(
            len(labelled),
            classes=lambda: values[labelled] if schema.has_classes else None,
            rows=lambda: self._rows_to_cut(train, features, leading, labelled),
            held_out_in=lambda folder: self._keys_in(folder / "valid.parquet", features),
        )
        sides = self._cut(source, "valid" in tables, USUAL_HELD_OUT_SHARE)
        training = labelled[sides["train"]] if sides else labelled

        if not own:
            if not (schema.has_classes or (saved and schema.targets is saved.targets)):
                schema.fit_scales(values[training])
            schema.take_features(self._fit(features, training, leading[training]), saved)
        weights = self._named(train, "weights")
        self._weights = weights[0].numbers(schema.parser.decimal) if weights else None
        self._splits = {
            split: Rows(self._inputs(cells, seen=features if cells is train else ()), *targets[split])
            for split, cells in tables.items()
        }
        self._splits |= {
            split: self._splits["train"]._replace(chosen=labelled[rows]) for split, rows in sides.items()
        }
        self.splits = [split for split in ("train", "valid", "test") if split in self._splits]
        self._copies: dict[str, Any] = {
            split: _copy(tables.get(split, train), self._splits[split].chosen) for split in self.splits[1:]
        }
        self._places: dict[str, Any] = {
            split: replace(tables.get(split, train), columns={}).place for split in self._copies
        }

    def _with_targets(self, tables: dict[str, Cells], features: list[Column], saved: Schema | None) -> Schema:
        targets = self._named(tables["train"], "target")
        kind: Any = "number" if self.target_kind == "number" else "label" if targets[1:] else "category"
        schema = Schema(
            self._parser.for_file([*features, *targets]), [Field(column.name, kind) for column in targets]
        )
        if schema.has_classes:
            stated = self._stated(targets[0])
            columns = [self._named(cells, "target")[0] for cells in tables.values()]
            classes = categories.class_names(columns, stated.is_categorical, stated.ignores_case)
            trained = saved.targets[0].categories if saved and schema.has_targets_of(saved) else []
            are_distinct = len(set(map(categories.label_key, classes))) == len(classes)
            classes = classes_to_use(classes, trained, categories.label_key if are_distinct else str)
            schema.targets[0].ignores_case = stated.ignores_case
            schema.targets[0].categories = (
                self.pretrained.in_its_order(classes) if self.pretrained else classes
            )
        elif saved and schema.has_targets_of(saved):
            schema.targets = saved.targets  # in the saved order too, so that each output keeps its meaning
        return schema

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Fits an `Unclear` error's choices to this command's settings.

        A list keeps the entries that it has, and no choice may leave out a column that is needed.
        """
        try:
            yield
        except Unclear as error:
            needed = set(map(key_of, [*listed(self.target), *listed(self.text), self.weights, self.time]))
            needed_as_numbers = needed if self.target_kind == "number" or listed(self.target)[1:] else set()
            barred = {"ignore": needed, "categorical": needed_as_numbers | {key_of(self.weights)}}
            choices = [
                choice._replace(value=listed(getattr(self, choice.key)) + choice.value)
                if isinstance(choice.value, list) and choice.key != "columns"
                else choice
                for choice in error.choices
                if key_of(choice.value[0]) not in barred.get(choice.key, ())
            ]
            raise Unclear(error.problem, *choices) from error.__cause__

    def _check_settings(self) -> None:
        if not (targets := set(map(key_of, listed(self.target)))):
            raise UsageError("data.target is missing: name the column to predict.")
        if len(targets) < len(listed(self.target)):
            raise UsageError("data.target names a column twice.")
        if self.text is None and self.pretrained:
            raise UsageError("model=hf reads a table's text: name its column in data.text.")
        if self.text is not None and not self.pretrained:
            raise UsageError("data.text needs a pretrained model: add model=hf model.name=NAME.")
        if self.text is not None and len(listed(self.text)) not in (1, 2):
            raise UsageError("data.text takes one column, or a list of two.")
        if self.text is not None and self.features is not None:
            raise UsageError(
                "A pretrained model reads data.text alone, so data.features would have no effect."
            )
        if self.max_length and self.text is None:
            raise UsageError("data.max_length is for data.text, so it would have no effect.")
        if self.weights and self.sampler in (None, "balanced"):
            raise UsageError("data.weights needs data.sampler=weighted.")
        if self.group and key_of(self.group) in targets:
            raise UsageError("data.group names the target, so no held-out class would have been trained on.")
        for name in (*listed(self.features), *listed(self.text)):
            if key_of(name) in targets:
                raise UsageError(
                    f"data.target: '{name}' is also among the inputs, which would give the answer away."
                )

    def _read(self) -> dict[str, Cells]:
        files, tables = find_tables(self.path, self.files), {}
        numbered = ((split, at, path) for split in files for at, path in enumerate(files[split]))
        self._checksums = file_checksums(
            {f"{split}.{at}" if at else split: path for split, at, path in numbered}
        )
        wanted = [] if self.columns else listed(self.target)
        for split, paths in files.items():
            try:
                cells = joined([self._file(path, wanted).read() for path in paths])
                for target in self._named(cells, "target"):
                    if not (len(target.sample) or target.labels()[1]):
                        raise NoSuchColumn(
                            f"data.target: the column '{target.name}' of {cells.path} is empty."
                        )
            except NoSuchColumn:
                if split != "test" or "test" in chosen_names(self.files):
                    raise
                log.warning(
                    "Data: %s has no target, so it is not tested. `steadytrain predict` takes it.", paths[0]
                )
            else:
                tables[split] = cells
                log.info("Data: %s rows in %s", f"{len(cells):,}", ", ".join(map(str, paths)))
        return tables

    def _file(self, path: Path, wanted: Sequence[str]) -> TableFile:
        return TableFile(path, wanted, listed(self.columns), self.encoding, *listed(self.sheet))

    @property
    def _parser(self) -> Parser:
        return Parser(self.decimal, self.decimal is not None, self.date_format, listed(self.missing))

    def _named(self, cells: Cells, setting: str) -> list[Column]:
        return self._parser.columns(cells, listed(getattr(self, setting)), f"data.{setting}")

    def _stated(self, column: Column) -> Stated:
        numeric, categorical, ignore_case = (
            any(column.cells.key(name, f"data.{key}") == column.key for name in listed(getattr(self, key)))
            for key in ("numeric", "categorical", "ignore_case")
        )
        return Stated(numeric or self.features is not None, numeric, categorical, ignore_case)

    def _feature_columns(self, cells: Cells) -> list[Column]:
        """Returns the features' columns. By default they are sorted by name, so the file's order cannot matter."""
        others = {
            cells.key(name, f"data.{key}")
            for key in ("target", "ignore", "weights", *(["group"] if self.features is None else []))
            for name in listed(None if getattr(self, key) is False else getattr(self, key))
        }
        names = listed(self.features) or ([] if self.text is not None else sorted(cells.columns))
        return self._parser.columns(
            cells, (name for name in names if key_of(name) not in others), "data.features"
        )

    def _rows_to_cut(
        self, cells: Cells, features: list[Column], targets: np.ndarray, labelled: np.ndarray
    ) -> cut.Rows:
        """Returns what the split goes by. It refuses rows that seem related, unless the user has said how."""
        columns = self._values_in(cells, features)
        rows = rows_of(columns, self._inputs_among(columns, features), labelled, targets[labelled])
        if not (self.group or self.time) and self.is_new_run and self.valid_fraction != 0:
            time = None if self.time is False else find_time(columns, labelled, targets)
            others = [] if self.group is False else [values for values in columns if values is not time]
            group = find_groups(others, labelled[rows.without_copies], targets)
            if time and time.is_dates and len(columns) == 1:  # it can only be a forecast
                self.time = time.column.name
            elif group or time:
                refuse_ambiguous(cells.path, group, time)
        if self.group:
            values = Values(self._named(cells, "group")[0], self._schema.parser)
            named = mixed(values.keys[labelled], keys_of(["group"]))
            rows.groups = np.where(values.is_missing[labelled], rows.keys, named)
        if self.time:
            rows.times = Values(self._named(cells, "time")[0], self._schema.parser).times(labelled)
        return rows

    def _values_in(self, cells: Cells, features: list[Column]) -> list[Values]:
        """Returns the values of each column that is neither a target nor empty."""
        known, found = {column.key: column for column in features if column.cells is cells}, []
        for key in sorted(cells.columns.keys() - set(map(key_of, listed(self.target)))):
            with suppress(UsageError):  # a nested column, which is not read
                column = known.get(key) or self._parser.columns(cells, [key], "")[0]
                found.append(Values(column, self._schema.parser))
        return [values for values in found if not values.is_missing.all()]

    def _inputs_among(self, columns: list[Values], features: list[Column]) -> list[Values]:
        """Returns the input columns in which copies of a row agree, which leaves out counters and identifiers."""
        keys = {*(column.key for column in features), *map(key_of, listed(self.text))}
        inputs = [values for values in columns if values.column.key in keys]
        return [values for values in inputs if not values.numbers_the_rows] or inputs

    def _keys_in(self, path: Path, features: list[Column]) -> np.ndarray | None:
        if not path.exists():
            return None
        cells = TableFile(path).read()
        return keys_of_rows(
            self._inputs_among(self._values_in(cells, features), features), np.arange(len(cells))
        )

    def _fit(self, columns: list[Column], rows: np.ndarray, targets: np.ndarray) -> list[Field]:
        fitting = Fitting(self._schema.parser, rows, targets, len(columns))
        fields = [field for column in columns if (field := fitting.field(column, self._stated(column)))]
        if not fields and self.text is None:
            raise UsageError(f"No column is left from which to predict '{listed(self.target)[0]}'.")
        return fields

    @property
    def _input_names(self) -> list[str]:
        return listed(self.text) or [field.name for field in self._schema.features]

    def _inputs(
        self, cells: Cells, parser: Parser | None = None, seen: Sequence[Column] = ()
    ) -> Features | Texts:
        """Returns the model's inputs for these cells. `seen` are columns of them that need not be examined again."""
        known = {column.key: column for column in seen}
        named = (parser or self._parser).columns(cells, self._input_names, "The model's inputs")
        columns = [known.get(column.key, column) for column in named]
        if self.text is not None:
            return Texts([column.text for column in columns], self.pretrained.tokenizer, self._max_length)
        return Features(self._schema.values_in(columns, parser), self._schema.encoder)

    @property
    def _max_length(self) -> int:
        return self.pretrained.fitting_length(self.max_length, "data.max_length")

    def _report(self) -> None:
        lines = [f"{name}: text" for name in listed(self.text)] + self._schema.describe()
        if len(lines) > _COLUMNS_SHOWN:
            lines[_COLUMNS_SHOWN - 2 : -2] = [f"and {len(lines) - _COLUMNS_SHOWN:,} more"]
        log.info("Data: the columns are read as:%s", "".join(f"\n  {line}" for line in lines))
        for split in self.splits:
            inputs, _, rows, _ = self._splits[split]
            full = (inputs.lengths[rows] == self._max_length).sum() if isinstance(inputs, Texts) else 0
            note = f"; {full:,} reach data.max_length, where they are cut" if full else ""
            log.info("Data: %s has %s rows%s", split, f"{len(rows):,}", note)

    # What the engine and the tools ask

    def facts(self) -> dict[str, Any]:
        facts = self._schema.facts()
        if self.text is not None:
            return facts | {
                "auto_class": "AutoModelForSequenceClassification",
                "longest_text": self._max_length,
            }
        encoder = self._schema.encoder
        facts |= {"input_size": encoder.width, "input_quantiles": encoder.quantiles()}
        return facts | ({"training_rows": self._training_rows} if "train" in self._splits else {})

    def _training_rows(self, most: int) -> tuple[Tensor, Tensor]:
        """Returns the inputs and targets of up to `most` shuffled rows. Numeric targets come standardised."""
        inputs, targets, chosen, _ = self._splits["train"]
        assert isinstance(inputs, Features)
        rows, scaling = (
            generator("training rows").permutation(chosen)[:most],
            self._schema.facts().get("target_scaling"),
        )
        return inputs[rows], torch.from_numpy(
            (targets[rows] - scaling[0]) / scaling[1] if scaling else targets[rows]
        )

    def usual_epochs(self) -> int:
        """Returns 5 to 40 epochs: a small table needs many to get enough steps, and a large one only a few."""
        return round(np.clip(40 * (10_000 / len(self._splits["train"].chosen)) ** 0.5, 5, 40))

    def baseline(self, split: str) -> Baseline:
        training, scored = (
            rows.targets[rows.chosen] for rows in (self._splits["train"], self._splits[split])
        )
        return baseline_of(training, scored, self._schema.facts())

    def checksums(self) -> dict[str, str]:
        return self._checksums

    def plain_samples(self, split: str) -> Iterator[tuple[int, Any]]:
        inputs, targets, chosen, _ = self._splits[split]
        for rows in np.array_split(chosen, max(1, len(chosen) // 1024)):
            contents = map(inputs.tokens_of, rows) if isinstance(inputs, Texts) else inputs[rows].numpy()
            yield from zip(rows.tolist(), zip(contents, targets[rows], strict=True), strict=True)

    def show(self, split: str, samples: Sequence[int]) -> list[dict[str, str | Image]]:
        shown: list[dict[str, str | Image]] = [
            {"where": os.path.basename(self._places[split](at)) if at < _LINES_SOUGHT else f"row {at + 1:,}"}
            for at in samples
        ]
        if (copy := self._copies[split]) is not None:
            inputs = set(map(key_of, self._input_names))
            rows = copy.take([copy[_ROW].index(sample).as_py() for sample in samples]).to_pylist()
            for fields, row in zip(shown, rows, strict=True):
                fields |= {
                    name: "" if cell is None else str(cell)
                    for name, cell in row.items()
                    if key_of(name) in inputs
                }
        return shown

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        rows = self._splits[split]
        if split != "train":
            order = Order(len(rows.targets), rows.chosen, HELD_OUT_SEED)
            return RowStream(rows, order, self._scoring_batch_size, shard)
        labels = rows.targets if self._schema.has_classes else None
        order = self._training_order(
            len(rows.targets), rows.chosen, lambda: labels, self._weights, derive_seed(seed, split)
        )
        fitting_size = int(np.clip(len(rows.chosen) // 32, 16, _USUAL_BATCH))
        return RowStream(rows, order, self.batch_size or fitting_size, shard)

    @property
    def _scoring_batch_size(self) -> int:
        return self.eval_batch_size or self.batch_size or _USUAL_BATCH

    def save(self, folder: Path) -> None:
        super().save(folder)
        for split, copy in self._copies.items():
            if copy is not None:
                with replacing(folder / f"{split}.parquet") as temporary:
                    pyarrow.parquet.write_table(copy, temporary)
        write_json(
            folder / "table.json",
            self._schema.to_json() | {"splits": self.splits, "checksums": self._checksums},
        )

    def _saved_schema(self, folder: Path | None) -> Schema | None:
        if folder is None or not (folder / "table.json").exists():
            return None
        return Schema.from_json(read_json(folder / "table.json"), self._parser)

    def restore(self, folder: Path) -> None:
        saved = read_json(folder / "table.json")
        self._schema, self._folder = Schema.from_json(saved, self._parser), folder
        self.splits, self._checksums, self._splits = saved["splits"], saved["checksums"], {}

    def is_restored(self, split: str) -> bool:
        if split not in self._splits and (path := self._folder / f"{split}.parquet").exists():
            cells = TableFile(path).read()
            numbers = cells.columns[key_of(_ROW)].to_numpy()
            self._splits[split] = Rows(self._inputs(cells), *self._schema.targets_in(cells), numbers)
        return split in self._splits

    def would_read(self, path: Path) -> bool:
        """Returns whether a new file at this path would change which files the splits are read from."""
        return self.path is not None and would_be_found(path, Path(self.path), self.files)

    def unlabelled(self, path: Path, flags: Mapping[str, Any]) -> Iterator[Unlabelled]:
        """Returns the batches of a file of new rows, for `predict`."""
        rows = NewRows(self._file(path, self._input_names), self._schema, self._inputs, flags)
        return rows.batches(self._scoring_batch_size)

    def intake(self) -> Intake:
        """Returns what an export puts before the model, with some real rows to check it on."""
        from steadytrain.data.table.exporting import intake_of

        if self.text is not None:
            raise UsageError("A model that reads text needs its tokenizer. Export it with --format hf.")
        copies = [path for split in self.splits if (path := self._folder / f"{split}.parquet").exists()]
        source = (
            TableFile(copies[0])
            if copies
            else self._file(find_tables(self.path, self.files)["train"][0], self._input_names)
        )
        cells = next(source.parts())
        features, rows = self._inputs(cells), np.arange(min(len(cells), _EXAMPLES))
        assert isinstance(features, Features)
        return intake_of(
            self._schema, self._parser.columns(cells, self._input_names, ""), features, rows, self.encoding
        )


def _copy(cells: Cells, rows: np.ndarray) -> Any:
    """Returns the given rows as an Arrow table, or None if they are too large to keep in the run's folder."""
    if sum(column.nbytes for column in cells.columns.values()) * len(rows) / len(cells) > _KEPT_BYTES:
        return None
    kept = {
        cells.names[key]: column.take(rows) for key, column in cells.columns.items() if key != key_of(_ROW)
    }
    return pa.table({**kept, _ROW: rows})
