"""A run's curves as they are drawn, and how they are thinned to fit a page or a figure."""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from steadytrain.loggers.curves import Curve, read_curves
from steadytrain.ranking.results import Result
from steadytrain.recorder.incidents import list_incidents, read_steps
from steadytrain.runs import RunFolder

_POINT_BYTES = 18  # a step and a value, in JSON
_STRETCH_POINTS = 3  # a stretch of steps is thinned to its lowest, its highest and its mean
_FEWEST_STRETCHES, _MOST_STRETCHES = 4, 4000
_CLOCK_POINTS = 100
_BYTES_PER_PROCESS = 10**8  # For less, a further process is not worth starting.
_MOST_PROCESSES = 16

_Read = TypeVar("_Read")


def for_each_run(read: Callable[..., _Read], results: Sequence[Result], *arguments: Any) -> list[_Read]:
    """Returns what `read` makes of each run. Long logs are shared out among processes."""
    for result in results:
        result.folder.warn_of_losses()
    size = sum(sum(result.folder.log_sizes().values()) for result in results)
    processes = min(len(results), size // _BYTES_PER_PROCESS, os.cpu_count() or 1, _MOST_PROCESSES)
    if processes < 2:
        return [read(result, *arguments) for result in results]
    with ProcessPoolExecutor(processes) as pool:
        # A folder's locks cannot be pickled.
        plain = [(result.folder.path, result.record) for result in results]
        return list(pool.map(_read_anew, repeat(read), plain, repeat(arguments)))


def _read_anew(read: Callable[..., _Read], run: tuple[Any, Any], arguments: tuple[Any, ...]) -> _Read:
    return read(Result(RunFolder(run[0]), run[1]), *arguments)


def curves_of(result: Result) -> dict[str, Curve]:
    """Returns the curve of each tag, without the rate of 0 that a dropped update logs.

    A run may diverge between two logged steps, so there its incident supplies the steps that led up to it.
    """
    curves = read_curves(result.folder)
    for tag in dict.fromkeys(
        tag for scores in result.watched.values() for tag in scores if tag not in curves
    ):
        points = [(step, scores[tag]) for step, scores in result.watched.items() if tag in scores]
        curves[tag] = Curve(*np.array(points).T)
    if dropped := curves.get("train/skipped_step"):
        for tag in [tag for tag in curves if f"{tag}/".startswith("train/lr/")]:
            curves[tag] = curves[tag].where(
                (curves[tag].values != 0) | ~np.isin(curves[tag].steps, dropped.steps)
            )
    kept = (
        [incident for incident in list_incidents(result.folder) if "path" in incident]
        if result.status == "diverged"
        else []
    )
    # The steps before a rollback were undone, and those of another optimizer have other tags.
    if (
        kept
        and (kept[-1]["action"] != "rollback" or kept[-1]["diverged"])
        and not result.config.get("optimizers")
    ):
        lines = [line for line in read_steps(kept[-1]["path"]) if line.step <= result.record.step]
        for tag, name in ("train/loss_step", "loss"), ("train/lr", "lr"), ("train/grad_norm", "grad_norm"):
            known = {line.step: getattr(line, name) for line in lines if getattr(line, name) is not None}
            known |= dict(zip(*curves.get(tag, ((), ())), strict=True))
            curves[tag] = Curve(*np.array(sorted(known.items()), float).reshape(-1, 2).T)
    return {tag: curve for tag, curve in curves.items() if len(curve.steps)}


def skipped_so_far(curves: Mapping[str, Curve], last: int) -> Curve | None:
    """Returns the number of steps skipped up to each step. The log marks only those steps, each with a 1."""
    marked = curves.get("train/skipped_step")
    if marked is None or not len(steps := np.unique(marked.steps[marked.steps <= last])):
        return None
    return Curve(np.array([0, *steps, last]), np.array([0, *range(1, len(steps) + 1), len(steps)], float))


def extremes(curve: Curve, stretches: int) -> np.ndarray:
    """Returns the indices of a curve's ends, and of the lowest and highest point of each stretch of its steps."""
    if len(curve.steps) <= _STRETCH_POINTS * stretches:
        return np.arange(len(curve.steps))
    starts, last = _starts(curve, stretches), len(curve.steps) - 1
    parts = np.pad(curve.values, (0, -len(curve.values) % starts[1]), mode="edge").reshape(len(starts), -1)
    return np.unique(np.concatenate([[0, last], starts + parts.argmin(1), starts + parts.argmax(1)]))


def _starts(curve: Curve, stretches: int) -> np.ndarray:
    """Returns the first index of each of at most so many stretches. All but the last have one length."""
    return np.arange(0, len(curve.steps), -(-len(curve.steps) // stretches))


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
    extras: dict[str, Any] = {}
    if len(broken := curve.steps[~is_finite]):
        extras["broken"] = _whole(broken[evenly(len(broken), max(2, stretches // 10))])
        curve = curve.where(is_finite)
    if len(curve.steps) > _STRETCH_POINTS * stretches:
        starts = _starts(curve, stretches)
        sizes = np.diff([*starts, len(curve.steps)])
        # A plain sum might overflow.
        means = np.add.reduceat(curve.values / sizes[0], starts) * (sizes[0] / sizes)
        extras["means"] = _points(curve.steps[starts + sizes // 2], means)
    return _points(*curve.where(extremes(curve, stretches))) | extras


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
    kept = evenly(len(steps), _CLOCK_POINTS)
    return _points(steps[kept], seconds[kept]) if len(steps) > 1 and np.isfinite(seconds[-1]) else None


def evenly(count: int, most: int) -> np.ndarray:
    """Returns at most `most` evenly spread indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _whole(steps: np.ndarray) -> list[int]:
    return steps.astype(int).tolist()


def _points(steps: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    return {"x": _whole(steps), "y": [float(f"{value:.6g}") for value in values.tolist()]}
