"""Reads a whole metrics.jsonl into one pair of arrays for each tag, quickly enough for millions of lines."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadytrain.files.limits import LINE_BYTES
from steadytrain.loggers.inspected import Inspected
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
    """Returns the curve of each tag that the run or `inspect` has logged, and raises if a line is damaged."""
    own, parts = _in_bulk(folder) or _line_by_line(folder.metrics), defaultdict(list)
    added = _line_by_line(path) if (path := Inspected(folder).scalars.path).exists() else {}
    for keys, blocks in chain(own.items(), added.items()):
        columns = dict(zip(keys, np.concatenate(blocks).reshape(-1, len(keys)).T, strict=True))
        for tag in (key for key in keys if key not in ("step", "epoch")):
            curve, is_there = Curve(columns["step"], columns[tag]), columns[tag] != _ABSENT
            parts[tag].append(curve if is_there.all() else curve.where(is_there))
    return {tag: _joined(pieces) for tag, pieces in parts.items()}


def _joined(pieces: list[Curve]) -> Curve:
    if len(pieces) == 1:
        return pieces[0]
    curve = Curve(*map(np.concatenate, zip(*pieces, strict=True)))
    return curve.where(curve.steps.argsort(kind="stable"))


def _line_by_line(path: Path) -> _Tables:
    tables: _Tables = defaultdict(lambda: [array("d")])
    for line in read_metrics(path):
        del line["axis"]
        tables[tuple(line)][0].extend(line.values())
    return tables


def _in_bulk(folder: RunFolder) -> _Tables | None:
    """Parses the lines into structs, which takes half the time of dicts. Returns None unless all is as usual.

    Checking each line would take as long again. So the checksum of the whole log, which a run notes as it ends, stands
    in for those of the lines.
    """
    import msgspec

    path, digest = folder.metrics, hashlib.sha256()
    expected = folder.record().log_checksum if checksums.list_of(path).exists() else ""
    if expected is None or not path.exists():
        return None

    tables: _Tables = defaultdict(list)
    keys: dict[str, tuple[str, ...]] = dict.fromkeys(("step", "epoch"), ("step", "epoch"))
    decoder = _decoder(keys)
    try:
        for block in _blocks(path):
            digest.update(block if expected else b"")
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
    return tables if expected in ("", digest.hexdigest()) else None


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
