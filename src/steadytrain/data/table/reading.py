"""Finds a table's files, and reads them into Arrow columns of trimmed text. Stored numbers stay numbers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from steadytrain.data.locating import (
    SPLIT_WORDS,
    candidates,
    chosen_names,
    name_parts,
    named_outright,
    visible_files,
)
from steadytrain.data.table import layout, records
from steadytrain.data.table.cells import Cells, Stretch, joined, key_of
from steadytrain.data.table.choices import Choice, Unclear
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

# UCI ships NAME.data and NAME.test.
_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data", ".train", ".valid", ".test")
_ENDINGS = (*_DELIMITED, ".parquet", ".pq", *records.WORKBOOKS, *records.JSON)
_PARQUET_ROWS = 2**14
_BLOCK_BYTES_PER_COLUMN = 2**11  # each block costs a few calls for each column, however few rows it has


class _Block(NamedTuple):
    """Some rows, as one of Arrow's readers gives them."""

    names: Sequence[str]
    arrays: list[Any]
    locate: Callable[[int], str]  # from a row's index in the file to "line 7"
    separator: str | None = None


def find_tables(path: str | None, files: Mapping[str, Any] | None) -> dict[str, list[Path]]:
    """Returns each split's files. A folder's only table is the training file, whatever its name."""
    if named := named_outright(path, files, "a table's file, or a folder of them"):
        return named
    folder, chosen = Path(str(path)).expanduser(), chosen_names(files)
    names = {Path(name).name for listed in chosen.values() for name in listed}
    found = candidates(folder, lambda file: _is_table(file) or file.name in names, chosen)
    if "train" not in found:
        taken = {file for paths in found.values() for file in paths}
        others = [file for file in visible_files(folder) if _is_table(file) and file not in taken]
        found["train"] = others = [
            file for file in others if file.suffix.lower() not in (".txt", ".json")
        ] or others
        if len(others) != 1:
            listed = f" It has {', '.join(file.name for file in others[:8])}." if others else ""
            raise UsageError(
                f"{folder} has no train file, such as train.csv.{listed} Name one in data.path or data.files.train."
            )
    for split, paths in found.items():
        if split not in chosen and len({file.suffix.lower() for file in paths}) > 1:
            raise UsageError(
                f"{folder} has {split} files of several kinds. Choose with data.files.{split}=NAME."
            )
    used = {path for paths in found.values() for path in paths}
    if unused := [path.name for path in visible_files(folder) if _is_table(path) and path not in used]:
        log.info(
            "Data: not used, since no split is named in them or in data.files: %s", ", ".join(unused[:8])
        )
    return {split: found[split] for split in SPLIT_WORDS if split in found}


def would_be_found(new: Path, folder: Path, files: Mapping[str, Any] | None) -> bool:
    """Returns whether a new file would join the folder's splits, or make it unclear which is the training file."""
    if not (_is_table(new) and new.resolve().parent == folder.resolve()):
        return False
    named = {split for split, words in SPLIT_WORDS.items() if words & set(name_parts(new))}
    return bool(named - chosen_names(files).keys()) or "train" not in candidates(folder, _is_table, files)


def _is_table(path: Path) -> bool:
    return _ends_in(path, _ENDINGS) and not path.name.startswith("~$")  # Excel's lock on an open workbook


def _ends_in(path: Path, endings: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(endings)


@dataclass
class TableFile:
    """A table's file, in any of the formats. `wanted` and `columns` are `Layout`'s; Parquet and JSON need neither."""

    path: Path
    wanted: Sequence[str] = ()
    columns: Sequence[str] | None = None
    encoding: str = "utf-8"
    sheet: str | None = None

    def read(self) -> Cells:
        """Returns all of the file's rows."""
        return joined(list(self.parts()))

    def parts(self) -> Iterator[Cells]:
        """Yields the file's rows a few megabytes at a time, without the empty ones.

        A workbook or a JSON file comes in one part.
        """
        first = 0
        with self._naming_faults():
            for names, arrays, locate, separator in self._blocks():
                keys = list(map(key_of, names))
                if twice := [key for key, count in Counter(keys).items() if count > 1]:
                    raise UsageError(
                        f"{self.path} has two columns named '{twice[0]}', in any letter case. Rename one."
                    )
                if length := len(arrays[0]):
                    columns, spellings = (dict(zip(keys, values, strict=True)) for values in (arrays, names))
                    yield Cells(columns, spellings, [Stretch(self.path, first, length, locate)], separator)
                first += length
        if not first:
            raise UsageError(f"{self.path} has no rows of data.")

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise Unclear(
                f"{self.path} is not text in {self.encoding.upper()}.",
                Choice("encoding", "cp1252", "if Excel saved it as CSV, in Western Europe or America"),
                Choice("encoding", "utf-16", "if it was saved as Unicode text"),
            ) from error
        except (OSError, pa.ArrowException) as error:
            raise UsageError(
                f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error
        except LookupError as error:
            raise UsageError(f"'{self.encoding}' is not an encoding. Try utf-8 or cp1252.") from error

    def _blocks(self) -> Iterator[_Block]:
        with self.path.open("rb") as file:
            start = file.read(4)
        if start in records.WORKBOOK_STARTS:
            yield _Block(*records.read_workbook(self.path, self.wanted, self.columns, self.sheet))
        elif start != b"PAR1" and not _ends_in(self.path, records.JSON):
            yield from self._delimited()
        elif self.columns and not self.wanted:
            raise UsageError(
                f"data.columns is for a file without a header, and {self.path} names its columns."
            )
        elif start == b"PAR1":
            yield from self._parquet()
        else:
            yield _Block(*records.read_json(self.path, self.encoding))

    def _parquet(self) -> Iterator[_Block]:
        for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(_PARQUET_ROWS):
            yield _Block(batch.schema.names, list(map(_plain, batch.columns)), lambda row: f"row {row + 1}")

    def _delimited(self) -> Iterator[_Block]:
        found = layout.Layout(self.path, self.encoding, self.wanted, self.columns)
        names = [name or f"unnamed {at + 1}" for at, name in enumerate(found.names)]

        def locate(row: int) -> str:
            return f"line {next(islice(found.data_rows(), row, None)).line}"

        try:
            for number, batch in enumerate(self._batches(found)):
                arrays = batch[int(found.has_header and not number) :].columns
                trimmed = list(map(pc.utf8_trim_whitespace, arrays))
                yield _Block(names, _without_empty_rows(trimmed), locate, found.separator)
        except pa.ArrowInvalid as error:
            if ragged := next((row for row in found.data_rows() if len(row.cells) != len(names)), None):
                raise UsageError(
                    f"{self.path}, line {ragged.line} has {len(ragged.cells)} cells, and the table has {len(names)} "
                    f"columns: {found.separator.join(ragged.cells)[:80]!r}. Mend or delete it."
                ) from error
            raise

    def _batches(self, found: layout.Layout) -> Any:
        """Opens the file with all columns as text, since Arrow would take numbers with one bad cell for text too."""
        numbered, blank = list(map(str, range(len(found.names)))), f'\ufeff" \t{found.separator}'
        return pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(
                column_names=numbered,
                skip_rows=found.skipped_lines,
                encoding=self.encoding,
                block_size=max(layout.LINE_BYTES, _BLOCK_BYTES_PER_COLUMN * len(numbered)),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=found.separator,
                quote_char='"' if found.is_quoted else False,
                newlines_in_values=found.is_quoted,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )


def _without_empty_rows(arrays: list[Any]) -> list[Any]:
    is_empty = np.ones(len(arrays[0]), bool)
    for array in arrays:
        is_empty &= pc.binary_length(array).to_numpy() == 0
        if not is_empty.any():
            return arrays
    return [array.filter(~is_empty) for array in arrays]


def _plain(array: Any) -> Any:
    """Returns numbers, or text as a CSV file would have it. Nested or binary columns stay, to be refused if used."""
    if pa.types.is_decimal(array.type):
        return array.cast(pa.float64())
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_nested
    if any(test(array.type) for test in tests) or "binary" in str(array.type):
        return array
    return pc.utf8_trim_whitespace(array.cast(pa.string()).fill_null(""))
