"""Turns a row's parsed values into the model's inputs. Training, `predict` and the exports all use this code."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.data.table.fields import Field

# Beyond so many deviations from the median, a value grows as its logarithm, so that no outlier drowns the rest.
_LINEAR_WITHIN = 4.0


class Encoder(nn.Module):
    """Scales numbers, adds a date's sines and cosines, and one-hot encodes categories and missing values.

    It takes (rows, columns) of what `Parser.values` gives, as float64, and returns (rows, inputs) as float32.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        *starts, self.width = accumulate((field.width for field in fields), initial=0)
        placed = [
            (column, start, field) for column, (start, field) in enumerate(zip(starts, fields, strict=True))
        ]
        self._quantities = [
            (column, start, field) for column, start, field in placed if field.kind != "category"
        ]
        self.numbers = _Table(
            "column place mean scale low high reach",
            [
                (
                    column,
                    start,
                    field.mean,
                    field.scale,
                    *field.bounds,
                    _LINEAR_WITHIN if field.quantiles else math.inf,
                )
                for column, start, field in self._quantities
            ],
        )
        self.waves = _Table(
            "column place frequency phase",
            [
                (column, start + 1 + 2 * cycle + turn, math.tau / period, turn * math.pi / 2)
                for column, start, field in placed
                for cycle, period in enumerate(field.periods)
                for turn in (0, 1)
            ],
        )
        # Each of these columns sets one input to 1. Where it has none to set, that is a spare one past the end.
        self.marks = _Table(
            "column place categories gap",
            [
                (
                    column,
                    start,
                    len(field.categories),
                    start + field.width - 1 if field.has_gaps else self.width,
                )
                for column, start, field in placed
                if field.kind == "category" or field.has_gaps
            ],
        )

    def forward(self, values: Tensor) -> Tensor:
        numbers, waves, marks = self.numbers, self.waves, self.marks
        inputs = values.new_zeros(values.shape[0], self.width + 1, dtype=torch.float32)
        if numbers.count:
            scaled = self._scaled(values.index_select(1, numbers.column))
            inputs = inputs.scatter(1, numbers.place.expand_as(scaled), scaled.float())
        if waves.count:
            days = values.index_select(1, waves.column)
            heights = torch.where(days.isnan(), 0, (days * waves.frequency + waves.phase).sin())
            inputs = inputs.scatter(1, waves.place.expand_as(heights), heights.float())
        if marks.count:
            codes = values.index_select(1, marks.column)
            places = torch.where((codes >= 0) & (codes < marks.categories), marks.place + codes, self.width)
            inputs = inputs.scatter(1, torch.where(codes.isnan(), marks.gap, places).long(), 1.0)
        return inputs[:, :-1].contiguous()

    def _scaled(self, values: Tensor) -> Tensor:
        numbers = self.numbers
        values = torch.where(values.isnan(), numbers.mean, values).maximum(numbers.low).minimum(numbers.high)
        scaled = (values - numbers.mean) / numbers.scale
        within = scaled.maximum(-numbers.reach).minimum(numbers.reach)
        return within + scaled.sign() * (1 + (scaled - within).abs()).log()

    def quantiles(self) -> list[list[float]]:
        """Returns the quantiles of each input, as encoded. An input that is only 0 or 1 has none."""
        found: list[list[float]] = [[] for _ in range(self.width)]
        rows = [
            field.quantiles or [field.mean - field.scale, field.mean + field.scale]
            for *_, field in self._quantities
        ]
        if rows:
            filled = nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows])
            for (_, start, field), row, scaled in zip(
                self._quantities, rows, self._scaled(filled).T, strict=True
            ):
                found[start] = scaled[: len(row)].tolist()
                for place in range(start + 1, start + 1 + 2 * len(field.cycles)):
                    found[place] = [-math.cos(math.pi * step / 8) for step in range(9)]
        return found


class _Table(nn.Module):
    """Constants in named columns, as buffers. `column` and `place` are indices."""

    def __init__(self, names: str, rows: Sequence[tuple[float, ...]]) -> None:
        super().__init__()
        self.count = len(rows)
        for at, name in enumerate(names.split()):
            kind = torch.int64 if name in ("column", "place") else torch.float64
            self.register_buffer(name, torch.tensor([row[at] for row in rows], dtype=kind))

    def __getattr__(self, name: str) -> Any:  # only so that the type checker lets a buffer be a tensor
        return super().__getattr__(name)
