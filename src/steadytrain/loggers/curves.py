"""Reads a whole metrics.jsonl into one pair of arrays for each tag, quickly enough for millions of lines."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadytrain.files.io import sha256
from steadytrain.files.limits import LINE_BYTES
from steadytrain.loggers.metrics import read_metrics
from steadytrain.runs import RunFolder, checksums

_BLOCK_BYTES = 2**17  # small enough to stay in the processor's cache
# Stands for a tag that a line lacks. NaN is a value like any other, and torch may flush a denormal number to zero.
_ABSENT = -1.2345678987654321e-300

_Tables = dict[tuple[str, ...], list[Any]]  # by the keys of some lines: their values, line after line


class Curve(NamedTuple):
    """One tag's values, in the order of their steps."""

    steps: np.ndarray
    values: np.ndarray

    def where(self, is_kept: np.ndarray) -> "Curve":
        """Returns the points that a mask or an array of indices chooses."""
        return Curve(self.steps[is_kept], self.values[is_kept])


def read_curves(folder: RunFolder) -> dict[str, Curve]:
    """Returns the curve of each tag in the run's metrics.jsonl, and raises if a line is damaged."""
    path, tables = folder.metrics, None
    # Checking each line takes longer than parsing it, so the checksum of a whole log stands in for those.
    if path.exists() and (
        not checksums.list_of(path).exists() or sha256(path) == folder.record().log_checksum
    ):
        tables = _in_bulk(path)
    parts = defaultdict(list)
    for keys, blocks in (tables or _line_by_line(path)).items():
        columns = dict(zip(keys, np.concatenate(blocks).reshape(-1, len(keys)).T, strict=True))
        for tag in keys:
            if tag not in ("step", "epoch") and (is_there := columns[tag] != _ABSENT).any():
                parts[tag].append(Curve(columns["step"], columns[tag]).where(is_there))
    curves = {tag: Curve(*map(np.concatenate, zip(*pieces, strict=True))) for tag, pieces in parts.items()}
    return {tag: curve.where(curve.steps.argsort(kind="stable")) for tag, curve in curves.items()}


def _line_by_line(path: Path) -> _Tables:
    tables: _Tables = defaultdict(lambda: [array("d")])
    for line in read_metrics(path):
        del line["axis"]
        tables[tuple(line)][0].extend(line.values())
    return tables


def _in_bulk(path: Path) -> _Tables | None:
    """Parses the lines into structs, which takes half the time of dicts. Returns None if a line is unusual."""
    import msgspec

    tables: _Tables = defaultdict(list)
    keys: dict[str, tuple[str, ...]] = dict.fromkeys(("step", "epoch"), ("step", "epoch"))
    decoder = _decoder(keys)
    try:
        for block in _blocks(path):
            try:
                lines = decoder.decode_lines(block)
            except msgspec.ValidationError:  # There is a new tag.
                for line in msgspec.json.Decoder().decode_lines(block):
                    axis = line.pop("axis")
                    keys[axis] = tuple(dict.fromkeys((*keys[axis], *line)))
                lines = (decoder := _decoder(keys)).decode_lines(block)
            kind: Any
            for kind, alike in groupby(lines, type):
                values = chain.from_iterable(map(msgspec.structs.astuple, alike))
                tables[kind.__struct_encode_fields__].append(np.fromiter(values, float))
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return tables


def _decoder(keys: Any) -> Any:
    """Returns a decoder of the lines that have, by axis, some of these keys and no others."""
    import msgspec

    def struct(axis: str) -> Any:
        names = {f"field{number}": key for number, key in enumerate(keys[axis])}
        fields = [(name, float) if key == "step" else (name, float, _ABSENT) for name, key in names.items()]
        return msgspec.defstruct(
            axis, fields, rename=names, tag_field="axis", tag=axis, forbid_unknown_fields=True, gc=False
        )

    return msgspec.json.Decoder(struct("step") | struct("epoch"), strict=False)  # so that "nan" is a number


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(LINE_BYTES - _BLOCK_BYTES):
            yield block
