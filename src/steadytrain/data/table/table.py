"""`data=table`: the settings, the splits, and what a run keeps of them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from steadytrain.contracts import BatchStream, Data, Shard
from steadytrain.data.locating import candidates, chosen_names, file_checksums, named_outright, visible_files
from steadytrain.data.predicting import Unlabelled
from steadytrain.data.splitting import Splitting
from steadytrain.data.streams import HELD_OUT_SEED, Order
from steadytrain.data.table import schema
from steadytrain.data.table.batches import RowStream, Texts
from steadytrain.data.table.parsing import Column, label_key
from steadytrain.data.table.reading import Cells, NoSuchColumn, TableFile, joined, key_of
from steadytrain.data.table.schema import Field, Inputs, Parser
from steadytrain.errors import UsageError
from steadytrain.files import read_json, replacing, write_json
from steadytrain.randomness import derive_seed
from steadytrain.values import Count

log = logging.getLogger(__name__)

Names = str | int | list[str | int] | None
_ENDINGS = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".txt", ".data")
_KEPT_BYTES = 64 * 2**20  # of a held-out split, in the run's folder
_ROW = "row in source"  # the column that the kept rows gain
_LONGEST_TEXT = 512


class _Split(NamedTuple):
    """A split's rows, among those of its files."""

    inputs: Inputs | Texts
    targets: np.ndarray
    rows: np.ndarray
    numbers: np.ndarray | None = (
        None  # of these rows in those files, where only a copy of the rows has been read
    )


@dataclass(kw_only=True)
class Table(Splitting, Data):
    """CSV, TSV or Parquet files. conf/data/table.yaml has the settings."""

    path: str | None = None
    files: Mapping[str, Any] | None = None
    target: str | int | None = None
    target_kind: Literal["class", "number"] = "class"
    features: Names = None
    ignore: Names = None
    text: Names = None
    max_length: Count | None = None
    weights: str | None = None
    columns: list[str | int] | None = None
    categorical: Names = None
    missing: Any = None
    decimal: Literal["point", "comma"] | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    batch_size: Count = 32
    eval_batch_size: Count | None = None
    pretrained: Any = None  # src/train.py passes it for model=hf

    domain = "samples"

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        self._check_settings()
        files = self._locate()
        named = {
            f"{split}.{at}" if at else split: path for split in files for at, path in enumerate(files[split])
        }
        self._checksums, tables = file_checksums(named), self._read(files)
        train = tables["train"]
        mark = self.decimal or schema.shown_decimal_mark(
            self._columns(train, [*self._feature_keys(train), self.target])
        )
        self._parser = Parser(mark, self.decimal is not None, self.date_format)
        saved = _read_schema(vocabulary_from) if vocabulary_from else None

        self._target = (
            self._fit_classes(tables, saved)
            if self.target_kind == "class"
            else Field(str(self.target), "number")
        )
        targets = {split: self._targets(cells) for split, cells in tables.items()}
        rows = {split: self._labelled(tables[split], targets[split]) for split in tables}
        self._labels = targets["train"] if self.target_kind == "class" else None
        labelled = rows["train"]
        cut = self._cut(
            len(labelled),
            lambda: None if self._labels is None else self._labels[labelled],
            "valid" in tables,
            0.2,
        )
        for split, chosen in cut.items():
            tables[split], targets[split], rows[split] = train, targets["train"], labelled[chosen]

        if self.target_kind == "number":
            is_same = saved and saved[1].kind == "number" and key_of(saved[1].name) == key_of(self.target)
            self._target = (
                saved[1]
                if saved and is_same
                else schema.fit_number_target(str(self.target), targets["train"][rows["train"]])
            )
        self._fields = self._fit_features(train, rows["train"], saved[0] if saved else [])
        self._weights = (
            self._columns(train, [self.weights], "data.weights")[0].numbers(mark) if self.weights else None
        )
        inputs = {id(cells): cells for cells in tables.values()}
        encoded = {key: self._inputs(cells) for key, cells in inputs.items()}
        kind = np.int64 if self.target_kind == "class" else np.float32
        self._splits = {
            split: _Split(encoded[id(tables[split])], targets[split].astype(kind), rows[split])
            for split in tables
        }
        self._kept = {
            split: _held_out_rows(tables[split], rows[split]) for split in tables.keys() - {"train"}
        }
        self.splits = [split for split in ("train", "valid", "test") if split in tables]
        self._report()

    def _check_settings(self) -> None:
        if self.target is None:
            raise UsageError("data.target is missing: name the column to predict.")
        if self.text is None and self.pretrained:
            raise UsageError("model=hf reads a table's text: name its column in data.text.")
        if self.text is not None and not self.pretrained:
            raise UsageError("data.text needs a pretrained model: add model=hf model.name=NAME.")
        if self.text is not None and len(_listed(self.text)) not in (1, 2):
            raise UsageError("data.text takes one column, or a list of two.")
        if self.text is not None and self.features is not None:
            raise UsageError(
                "A pretrained model reads data.text alone, so data.features would have no effect."
            )
        if self.max_length and self.text is None:
            raise UsageError("data.max_length is for data.text, so it would have no effect.")
        if self.weights and self.sampler in (None, "balanced"):
            raise UsageError("data.weights needs data.sampler=weighted.")
        if key_of(self.target) in map(key_of, [*_listed(self.features), *_listed(self.text)]):
            raise UsageError(
                f"data.target: '{self.target}' is also among the inputs, which would give the answer away."
            )

    # Reading

    def _locate(self) -> dict[str, list[Path]]:
        chosen = chosen_names(self.files)
        if named := named_outright(self.path, self.files, "a CSV, TSV or Parquet file, or a folder of them"):
            return named
        path = Path(str(self.path)).expanduser()
        names = {Path(name).name for listed in chosen.values() for name in listed}
        found = candidates(path, lambda one: _is_table(one) or one.name in names, chosen)
        if "train" not in found:
            taken = {one for paths in found.values() for one in paths}
            others = [one for one in visible_files(path) if _is_table(one) and one not in taken]
            others = [one for one in others if one.suffix.lower() != ".txt"] or others
            if len(others) != 1:
                listed = f" It has {', '.join(one.name for one in others[:8])}." if others else ""
                raise UsageError(
                    f"{path} has no train file, such as train.csv.{listed} Name one in data.path or data.files.train."
                )
            found["train"] = others
        for split, paths in found.items():
            if split not in chosen and len({"".join(one.suffixes[-1:]).lower() for one in paths}) > 1:
                raise UsageError(
                    f"{path} has {split} files of several kinds. Choose with data.files.{split}=NAME."
                )
        return found

    def _file(self, path: Path, wanted: Sequence[Any]) -> TableFile:
        columns = None if self.columns is None or path.suffix.lower() == ".parquet" else _listed(self.columns)
        return TableFile(path, list(map(str, wanted)), columns, self.encoding)

    def _read(self, files: Mapping[str, list[Path]]) -> dict[str, Cells]:
        tables = {}
        for split, paths in files.items():
            try:
                cells = joined([self._file(path, [self.target]).read() for path in paths])
                (target,) = self._columns(cells, [self.target], "data.target")
                if not len(target.sample) and not target.labels()[1]:
                    raise NoSuchColumn(f"data.target: the column '{target.name}' of {paths[0]} is empty.")
            except NoSuchColumn:
                if split != "test" or "test" in chosen_names(self.files):
                    raise
                log.warning(
                    "Data: %s has no '%s', so it is not tested. `steadytrain predict` takes it.",
                    paths[0],
                    self.target,
                )
                continue
            tables[split] = cells
            log.info("Data: %s rows in %s", f"{len(cells):,}", ", ".join(map(str, paths)))
        return tables

    def _columns(self, cells: Cells, names: Sequence[Any], setting: str = "data.features") -> list[Column]:
        return [Column(cells, cells.key(name, setting), _listed(self.missing)) for name in names]

    def _keys(self, cells: Cells, setting: str) -> list[str]:
        return [cells.key(name, f"data.{setting}") for name in _listed(getattr(self, setting))]

    def _feature_keys(self, cells: Cells) -> list[str]:
        """By name, so that the order of a file's columns cannot matter."""
        others = {key for setting in ("target", "ignore", "weights") for key in self._keys(cells, setting)}
        keys = self._keys(cells, "features") if self.features is not None else sorted(cells.columns)
        return [] if self.text is not None else [key for key in keys if key not in others]

    # Fitting. A saved schema serves wherever it fits, since the weights were trained on it.

    def _fit_classes(self, tables: Mapping[str, Cells], saved: tuple[list[Field], Field] | None) -> Field:
        columns = [self._columns(cells, [self.target])[0] for cells in tables.values()]
        is_stated = columns[0].key in self._keys(columns[0].cells, "categorical")
        classes = schema.class_names(columns, self._parser, is_stated)
        before = saved[1].categories if saved and key_of(saved[1].name) == columns[0].key else []
        if set(map(label_key, classes)) <= set(map(label_key, before)):
            classes = before
        return Field(columns[0].name, "category", categories=classes)

    def _targets(self, cells: Cells) -> np.ndarray:
        """-1 for a missing class, NaN for a missing number."""
        (column,) = self._columns(cells, [self.target], "data.target")
        return (self._parser.codes if self.target_kind == "class" else self._parser.quantities)(
            column, self._target
        )

    def _labelled(self, cells: Cells, targets: np.ndarray) -> np.ndarray:
        lacking = targets < 0 if self.target_kind == "class" else np.isnan(targets)
        if lacking.any():
            where = cells.place(int(lacking.argmax()))
            log.warning(
                "Data: %s rows without a '%s' are left out, the first at %s.",
                f"{lacking.sum():,}",
                self.target,
                where,
            )
        return np.flatnonzero(~lacking)

    def _fit_features(self, cells: Cells, rows: np.ndarray, saved: list[Field]) -> list[Field]:
        keys, categorical = self._feature_keys(cells), self._keys(cells, "categorical")
        fitted = (
            schema.fit_feature(
                column, rows, self._parser, column.key in categorical, self.features is not None
            )
            for column in self._columns(cells, keys)
        )
        fields = [field for field in fitted if field]
        if not fields and self.text is None:
            raise UsageError(
                f"No column is left from which to predict '{self.target}'. The warnings above say why."
            )
        if sorted(key_of(one.name) for one in saved) == sorted(key_of(one.name) for one in fields):
            return saved
        if saved:
            log.warning(
                "Data: these are not the columns of the run that the weights come from, so they are fitted anew."
            )
        return fields

    def _inputs(self, cells: Cells, parser: Parser | None = None) -> Inputs | Texts:
        if self.text is None:
            columns = self._columns(cells, [field.name for field in self._fields], "The run's features")
            return Inputs(self._fields, columns, parser or self._parser)
        texts = [column.text for column in self._columns(cells, _listed(self.text), "data.text")]
        return Texts(texts, self.pretrained.tokenizer, self._max_length)

    @property
    def _max_length(self) -> int:
        return self.pretrained.fitting_length(self.max_length, "data.max_length", _LONGEST_TEXT)

    def _report(self) -> None:
        lines = [f"{field.name}: {schema.describe(field)}" for field in self._fields]
        lines += [f"{name}: text" for name in _listed(self.text)]
        lines.append(f"{self._target.name}, the target: {schema.describe(self._target)}")
        mark = ", with decimal commas" if self._parser.decimal == "comma" else ""
        log.info("Data: the columns are read as%s:%s", mark, "".join(f"\n  {line}" for line in lines))
        for name in self.splits:
            inputs, _, rows, _ = self._splits[name]
            full = (inputs.lengths[rows] == self._max_length).sum() if isinstance(inputs, Texts) else 0
            log.info(
                "Data: %s has %s rows%s",
                name,
                f"{len(rows):,}",
                f"; {full:,} reach data.max_length, where they are cut" if full else "",
            )

    # What the engine and the tools ask

    def facts(self) -> dict[str, Any]:
        target = self._target
        facts: dict[str, Any] = {"output_size": len(target.categories), "classes": target.categories}
        if target.kind == "number":
            facts = {"output_size": 1, "target_mean": target.mean, "target_scale": target.scale}
        if self.text is not None:
            return facts | {"auto_class": "AutoModelForSequenceClassification"}
        return facts | {"input_size": sum(field.width for field in self._fields)}

    def checksums(self) -> dict[str, str]:
        return self._checksums

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        inputs, targets, rows, numbers = self._splits[split]
        if split != "train":
            order = Order(len(targets), rows, HELD_OUT_SEED)
            return RowStream(inputs, targets, order, self.eval_batch_size or self.batch_size, shard, numbers)
        order = self._training_order(
            len(targets), rows, lambda: self._labels, self._weights, derive_seed(seed, split)
        )
        return RowStream(inputs, targets, order, self.batch_size, shard)

    def save(self, folder: Path) -> None:
        for split, table in self._kept.items():
            if table is not None:
                with replacing(folder / f"{split}.parquet") as temporary:
                    pyarrow.parquet.write_table(table, temporary)
        contents: dict[str, Any] = {
            "features": list(map(asdict, self._fields)),
            "target": asdict(self._target),
        }
        contents |= {"decimal": self._parser.decimal, "splits": self.splits, "checksums": self._checksums}
        write_json(folder / "table.json", contents)

    def restore(self, folder: Path) -> None:
        saved = read_json(folder / "table.json")
        self._fields, self._target = [Field(**one) for one in saved["features"]], Field(**saved["target"])
        self._parser = Parser(saved["decimal"], self.decimal is not None, self.date_format)
        self.splits, self._checksums, self._splits, self._folder = (
            saved["splits"],
            saved["checksums"],
            {},
            folder,
        )

    def is_restored(self, split: str) -> bool:
        if split not in self._splits and (path := self._folder / f"{split}.parquet").exists():
            cells = TableFile(path, []).read()
            targets = self._targets(cells).astype(np.int64 if self.target_kind == "class" else np.float32)
            self._splits[split] = _Split(
                self._inputs(cells), targets, np.arange(len(cells)), cells.columns[key_of(_ROW)].to_numpy()
            )
        return split in self._splits

    def unlabelled(self, path: Path, encoding: str | None) -> Iterator[Unlabelled]:
        if not path.is_file():
            raise UsageError(f"This run predicts the rows of a table, and {path} is not a file.")
        wanted = _listed(self.text) or [field.name for field in self._fields]
        file, unseen, size = self._file(path, wanted), Counter[str](), self.eval_batch_size or self.batch_size
        file.encoding, file.encoding_key, mark = encoding or self.encoding, "--encoding", None
        for cells in file.stretches():
            mark = (
                mark
                or self.decimal
                or schema.shown_decimal_mark(self._columns(cells, wanted, "The run's features"))
            )
            inputs = self._inputs(
                cells, Parser(mark or self._parser.decimal, self.decimal is not None, self.date_format)
            )
            unseen.update(getattr(inputs, "unseen", {}))
            shown = {cells.names[key]: column.to_pylist() for key, column in cells.columns.items()}
            for start in range(0, len(cells), size):
                rows = np.arange(start, min(start + size, len(cells)))
                yield Unlabelled(
                    inputs[rows], {name: column[start : start + size] for name, column in shown.items()}
                )
        for name, count in unseen.items():
            log.warning(
                "In '%s', %s rows have a category that the run does not know. They count as none of its own.",
                name,
                f"{count:,}",
            )


def _listed(names: Any) -> list[str]:
    return [] if names is None else list(map(str, names if isinstance(names, list) else [names]))


def _is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_ENDINGS)


def _read_schema(folder: Path) -> tuple[list[Field], Field] | None:
    if not (folder / "table.json").exists():
        return None
    saved = read_json(folder / "table.json")
    return [Field(**one) for one in saved["features"]], Field(**saved["target"])


def _held_out_rows(cells: Cells, rows: np.ndarray) -> Any:
    """As an Arrow table, if they are few enough to keep."""
    if sum(column.nbytes for column in cells.columns.values()) * len(rows) / len(cells) > _KEPT_BYTES:
        return None
    kept = {
        cells.names[key]: column.take(rows) for key, column in cells.columns.items() if key != key_of(_ROW)
    }
    return pa.table({**kept, _ROW: rows})
