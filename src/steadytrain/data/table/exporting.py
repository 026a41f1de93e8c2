"""What a table's export puts before the model: the encoder, and in ONNX a graph that parses cells like `Column`."""

import re
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import torch

from steadytrain.data.onnx_graphs import Graph, Value
from steadytrain.data.predicting import Intake
from steadytrain.data.table import dates
from steadytrain.data.table.batches import Features
from steadytrain.data.table.fields import Field
from steadytrain.data.table.parsing import MISSING, MISSING_NUMBER, NUMBERS, Column, is_number
from steadytrain.data.table.schema import Schema
from steadytrain.errors import UsageError

_GROUPS = 5  # of thousands in one number, at most
_PARTS = {"Y": r"\d{4}|\d\d", "m": "0?[1-9]|1[0-2]", "d": r"[0-3]?\d", "b": "[A-Za-z]+", "p": "[AaPp][Mm]"}
_PARTS |= {"y": _PARTS["Y"], "B": _PARTS["b"]} | dict.fromkeys("HIMS", r"\d\d?")


def intake_of(
    schema: Schema, columns: Sequence[Column], features: Features, rows: np.ndarray, encoding: str
) -> Intake:
    """Returns a table's `Intake`. `columns` and `features` hold the same real rows, as text and as values.

    `rows` chooses those on which the export is checked.
    """
    about = {
        "names": schema.targets[0].categories or [field.name for field in schema.targets],
        "columns": [field.name for field in schema.features],
        "kinds": [field.kind for field in schema.features],
        "categories": {field.name: field.categories for field in schema.features if field.kind == "category"},
        "separator": schema.parser.separator or ",",
        "encoding": "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding,
    }
    text = np.array([column.text.take(rows).to_pylist() for column in columns], object).T
    graph = partial(_reading_graph, schema, columns)
    return Intake(
        schema.encoder,
        "cells",
        torch.from_numpy(features.values[rows]),
        1,
        features[rows],
        about,
        graph,
        text,
    )


def _reading_graph(schema: Schema, columns: Sequence[Column]) -> Any:
    """Returns an ONNX model from (rows, columns) of strings to the encoder's input. It fails on a bad cell."""
    graph, fields, parser = Graph(), schema.features, schema.parser
    cells, missing = (
        graph.input("cells", str, ["rows", len(fields)]),
        [*MISSING, *MISSING_NUMBER, *parser.missing],
    )
    numbers = [at for at, field in enumerate(fields) if field.kind == "number"]
    parts = [_numbers(cells.take(numbers, 1), parser.decimal or "point", missing)] if numbers else []
    others = [at for at, field in enumerate(fields) if field.kind != "number"]
    for at in others:
        text, field = cells.take([at], 1), fields[at]
        if field.kind == "category":
            parts.append(_codes(text, field, columns[at].labels()[1], parser.missing))
        else:
            parts.append(_days(text, field, str(field.date_format), missing))
    values = graph.op("Concat", *parts, axis=1).take(np.argsort(numbers + others), 1)
    return graph.model(values, "values", ["rows", len(fields)])


def _codes(text: Value, field: Field, met: Sequence[str], missing: Sequence[str]) -> Value:
    """Returns each cell's category. ONNX cannot normalise text, so the graph lists the spellings `predict` takes."""
    spellings = {*MISSING, *field.spellings, *met}
    for name, ending in product(field.categories, ("", ".", ".0")):
        spellings |= {
            case + ending for case in (name, name.lower(), name.upper(), name.title(), name.capitalize())
        }
    ordered = sorted(spellings)
    codes = dict(zip(ordered, field.codes_of(ordered), strict=True)) | dict.fromkeys(missing, -1)
    # -1 is a missing category here, and -2 an unknown one.
    found = text.looked_up({spelling: code for spelling, code in codes.items() if code != -2}, -2)
    return found.equals(-1).where(np.nan, found.equals(-2).where(-1, found))


def _numbers(text: Value, mark: str, missing: Sequence[str]) -> Value:
    is_missing = text.is_among(missing)
    text = _checked(is_missing.where("0", text), NUMBERS[mark], f"a number with a decimal {mark}")
    for separator in ("," if mark == "point" else ".", " ", "\u00a0", "\u202f", "'", "\u2019"):
        text = reduce(Value.joined, text.pieces(separator, _GROUPS))
    whole, fraction = text.pieces(",", 2)
    text = fraction.equals("").where(whole, whole.joined(".").joined(fraction))
    before, after = text.pieces("\u2212", 2)
    values = after.equals("").where(before, text.graph.constant("-").joined(after)).number()
    for placeholder in filter(is_number, missing):
        is_missing = is_missing | values.equals(float(placeholder))
    return is_missing.where(np.nan, values)


def _checked(text: Value, pattern: str, what: str) -> Value:
    """Returns the text, through a node that fails if a cell does not match the pattern.

    ONNX can raise an error only by an index out of range. The error's message has the node's name.
    """
    misfits = (~text.graph.op("RegexFullMatch", text, pattern=pattern)).cast(np.int64)
    nothing = text.graph.op("Gather", np.array([""], object), misfits, name=f"each cell must be {what}")
    return text.joined(nothing)


def _days(text: Value, field: Field, spelling: str, missing: Sequence[str]) -> Value:
    is_missing = text.is_among(missing)
    parts, pattern = _date_parts(text, field, spelling)
    text_or_not = "|".join([pattern, *map(re.escape, missing)])
    # Pieces that are not digits count as 0, since a missing cell has them too.
    nothing = (
        _checked(text, text_or_not, f"a date as {spelling}, in {field.name}").equals("\0").cast(np.float64)
    )
    year, month = parts["Y"], parts.get("m", nothing + 1)
    year = (year < 100).where(year + (((field.middle_year or 0) - year) / 100 + 0.5).floor() * 100, year)
    # A year that begins in March has its leap day last.
    year, month = (month < 3).where(year - 1, year), (month < 3).where(month + 9, month - 3)
    leap_days = (year / 4).floor() - (year / 100).floor() + (year / 400).floor()
    days = year * 365 + leap_days + ((month * 153 + 2) / 5).floor() + parts.get("d", 1) - 719_469
    if "I" in parts:
        parts["H"] = parts["I"].equals(12).where(0, parts["I"]) + parts.get("p", 0)
    seconds = (
        days * 86_400
        + nothing
        + sum(parts.get(key, 0) * size for key, size in zip("HMS", (3600, 60, 1), strict=True))
    )
    return is_missing.where(np.nan, seconds / 86_400)


def _date_parts(text: Value, field: Field, spelling: str) -> tuple[dict[str, Any], str]:
    """Returns the date's numbers, by their letters in strptime; and the pattern that a cell must match."""
    if spelling == dates.ISO:
        return _iso_parts(text), dates.ISO_PARTS
    if spelling in dates.PERIODS:
        letter, pattern, days = dates.PERIODS[spelling]
        year, number = _cut(text, letter + letter.lower())
        leading, trailing = _cut(number, "- ")  # as in Q1 2024
        year, number = year.equals("").where(trailing, year), leading
        pattern += f"|{dates.QUARTER_FIRST}" * (spelling == dates.QUARTERS)
        return {"Y": _digits(_cut(year, "- ")[0]), "d": (_digits(number) - 1) * days + 1}, pattern
    tokens = re.findall("%(.)([^%]*)", spelling)
    if (
        spelling[0] != "%"
        or any(key not in _PARTS for key, _ in tokens)
        or not all(after for _, after in tokens[:-1])
    ):
        raise UsageError(
            f"An ONNX file cannot read the dates of '{field.name}' as {spelling}. It knows "
            f"%{' %'.join(_PARTS)}, with a separator after each. Export to .pt2, which takes days since 1970."
        )
    months = {name[:size]: number for number, name in enumerate(dates.MONTHS, 1) for size in (3, 9)}
    parts = {}
    for key, after in tokens:
        piece, text = text.pieces(after, 2) if after else (text, text)
        words = months if key in "bB" else {"am": 0, "pm": 12} if key == "p" else {}
        in_any_case = {
            case(word): value for word, value in words.items() for case in (str, str.title, str.upper)
        }
        parts[{"y": "Y", "b": "m", "B": "m"}.get(key, key)] = (
            piece.looked_up(in_any_case, 0) if words else _digits(piece)
        )
    named = {"b": "|".join(case(name) for name in months for case in (str, str.title, str.upper))}
    patterns = _PARTS | named | {"B": named["b"]}
    return parts, "".join(f"(?:{patterns[key]}){re.escape(after)}" for key, after in tokens)


def _iso_parts(text: Value) -> dict[str, Any]:
    day, rest = _cut(_cut(text, ["Z", "UTC"])[0], "T ")
    clock, east = rest.pieces("+", 2)
    clock, west = clock.pieces("-", 2)
    numbers = [*day.pieces("-", 3), *_cut(clock, ". ")[0].pieces(":", 3)]
    parts = dict(zip("YmdHMS", map(_digits, numbers), strict=True))
    for sign, zone in (-1, east), (1, west):
        offset = _digits(Value.joined(*zone.pieces(":", 2)))  # as in 530 for five hours and a half
        parts["M"] += (offset - (offset / 100).floor() * 40) * sign
    return parts


def _cut(text: Value, separators: Sequence[str]) -> tuple[Value, Value]:
    """Returns what stands before the first of these separators, and what follows."""
    before, rest = text.pieces(separators[0], 2)
    for separator in separators[1:]:
        before, more = before.pieces(separator, 2)
        rest = more.joined(rest)
    return before, rest


def _digits(text: Value) -> Value:
    return text.graph.op("RegexFullMatch", text, pattern=r"\d+").where(text, "0").number()
