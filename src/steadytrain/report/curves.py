"""A run's logged values, and how they are thinned to fit a page."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steadytrain.loggers.metrics import read_metrics
from steadytrain.runs import RunFolder

_POINT_BYTES = 18  # a step and a value, in JSON
_STRETCH_POINTS = 3  # a stretch of steps is thinned to its lowest, its highest and its mean
_FEWEST_STRETCHES, _MOST_STRETCHES = 4, 4000
_CLOCK_POINTS = 100


class Curve(NamedTuple):
    """One tag's values."""

    steps: np.ndarray
    values: np.ndarray


def read_curves(folder: RunFolder) -> dict[str, Curve]:
    """Returns the curve of each tag in the run's metrics.jsonl."""
    folder.warn_of_losses()
    # Lines with the same keys share one flat array of their values.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for line in read_metrics(folder.metrics):
        del line["axis"], line["epoch"]
        tables[tuple(line)].extend(line.values())
    parts = defaultdict(list)
    for keys, cells in tables.items():
        columns = dict(zip(keys, np.frombuffer(cells).reshape(-1, len(keys)).T, strict=True))
        steps = columns.pop("step")
        for tag, values in columns.items():
            parts[tag].append(np.stack([steps, values]))
    joined = {tag: np.hstack(pieces) for tag, pieces in parts.items()}
    return {tag: Curve(*both[:, both[0].argsort(kind="stable")]) for tag, both in joined.items()}


def fitted(curves: Mapping[str, Curve], room: int) -> dict[str, dict[str, Any]]:
    """Returns the curves for page.js, in about `room` bytes. Short ones stay whole, and long ones share the rest."""

    def size(stretches: int) -> int:
        return _POINT_BYTES * sum(
            min(len(curve.steps), _STRETCH_POINTS * stretches) for curve in curves.values()
        )

    stretches = max(_FEWEST_STRETCHES, bisect_right(range(1, _MOST_STRETCHES + 1), room, key=size))
    return {tag: thinned(curve, stretches) for tag, curve in curves.items()}


def thinned(curve: Curve, stretches: int) -> dict[str, Any]:
    """Returns a curve's ends, and the lowest and highest point of each stretch of steps, so that no spike is lost.

    Smoothing those would give spikes too much weight, so each stretch's mean is kept for it. Steps with a value
    that is not finite are listed apart.
    """
    is_finite = np.isfinite(curve.values)
    steps, values = curve.steps[is_finite], curve.values[is_finite]
    extras: dict[str, Any] = {}
    if len(broken := curve.steps[~is_finite]):
        extras["broken"] = _whole(broken[_evenly(len(broken), max(2, stretches // 10))])
    if len(steps) > _STRETCH_POINTS * stretches:
        starts = np.arange(stretches) * len(steps) // stretches
        parts = np.split(values, starts[1:])
        middles = starts + np.array([len(part) // 2 for part in parts])
        extras["means"] = _points(steps[middles], np.array([(part / len(part)).sum() for part in parts]))
        extremes = starts[:, None] + np.array([(part.argmin(), part.argmax()) for part in parts])
        kept = np.unique([0, *extremes.flat, len(steps) - 1])
        steps, values = steps[kept], values[kept]
    return _points(steps, values) | extras


def clock(curves: Mapping[str, Curve]) -> dict[str, Any] | None:
    """Returns the seconds of training and validation up to each step, or None if no times were logged.

    They are measured up to the last epoch's end, and estimated from the logged steps after it.
    """
    steps, seconds = np.zeros(1), np.zeros(1)
    if epochs := curves.get("time/epoch"):
        steps, seconds = np.append(steps, epochs.steps), np.append(seconds, epochs.values.cumsum())
    if logged := curves.get("time/step"):
        later = logged.steps > steps[-1]
        spent = np.diff(logged.steps[later], prepend=steps[-1]) * logged.values[later]
        steps, seconds = (
            np.append(steps, logged.steps[later]),
            np.append(seconds, seconds[-1] + spent.cumsum()),
        )
    kept = _evenly(len(steps), _CLOCK_POINTS)
    return _points(steps[kept], seconds[kept]) if len(steps) > 1 and np.isfinite(seconds[-1]) else None


def _evenly(count: int, most: int) -> np.ndarray:
    """Returns at most `most` evenly spread indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _whole(steps: np.ndarray) -> list[int]:
    return steps.astype(int).tolist()


def _points(steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    return {"x": _whole(steps), "y": [float(f"{value:.6g}") for value in values.tolist()]}
