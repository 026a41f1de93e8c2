"""Turns the curves of `+policy=layers` into a table of layer by step for each statistic, which page.js draws."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from steadytrain.loggers.curves import Curve
from steadytrain.recorder.diagnosis import layers_in

# With the titles of their charts.
STATISTICS = {
    "activation": "Output (RMS)",
    "peak": "Output (largest magnitude)",
    "gradient": "Gradient (norm)",
    "update": "Update (relative to the weights)",
    "weight": "Weights (RMS)",
}
_COLUMNS = 200  # so that each is at least a pixel wide, even on a phone


def heat_maps(curves: Mapping[str, Curve]) -> dict[str, dict[str, Any]]:
    """Returns the heat map of each statistic that was logged, with the layers in the order of the forward pass."""
    layers, maps = layers_in(curves), {}
    for statistic in STATISTICS:
        if rows := {name: row for name in layers if (row := curves.get(f"layers/{statistic}/{name}_step"))}:
            maps[statistic] = _heat_map(rows)
    return maps


def _heat_map(rows: Mapping[str, Curve]) -> dict[str, Any]:
    """A column is a stretch of steps, and has each layer's highest value in it, so that no spike is lost."""
    steps = np.unique(np.concatenate([curve.steps for curve in rows.values()])).astype(int)
    width = math.ceil((steps[-1] - steps[0] + 1) / _COLUMNS)
    stretches, starts = np.unique((steps - steps[0]) // width, return_index=True)
    firsts, lasts = steps[starts], steps[[*(starts[1:] - 1), -1]]
    cells = np.full((len(rows), len(starts)), -1.0)  # No statistic is negative, so this marks a gap.
    with np.errstate(invalid="ignore"):
        for row, curve in zip(cells, rows.values(), strict=True):
            np.maximum.at(row, lasts.searchsorted(curve.steps), curve.values)  # which keeps a NaN
    broken = np.concatenate([curve.steps[~np.isfinite(curve.values)] for curve in rows.values()])
    _, first_in_column = np.unique(lasts.searchsorted(broken := np.unique(broken)), return_index=True)
    return {
        "names": list(rows),
        "x": (steps[0] + stretches * width + (width - 1) / 2).tolist(),
        "spans": np.stack([firsts, lasts], 1).tolist(),
        "values": [list(map(_plain, row)) for row in cells.tolist()],
        "broken": broken[first_in_column].astype(int).tolist(),
    }


def _plain(value: float) -> float | str | None:
    if not math.isfinite(value):
        return str(value)
    return None if value < 0 else float(f"{value:.4g}")
