"""Draws line charts as PNG bytes. painter.py runs this file as a script, which turns pickled charts into PNGs."""

import io
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # by label: the steps, and the values


def png(panels: Mapping[str, Series], incident: int | None) -> bytes:
    """Returns a PNG with one panel for each title, one under another. A dashed line marks the step `incident`."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(6.4, 1.6 + 1.6 * len(panels)), layout="constrained")
    for axes, title in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        _draw(axes, title, panels[title], incident)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _draw(axes: Any, title: str, series: Series, incident: int | None) -> None:
    from matplotlib.ticker import MaxNLocator

    for label, (steps, values) in series.items():
        axes.plot(steps, values, label=label, linewidth=1.2, marker="." if len(values) < 40 else None)
    if incident is not None:
        axes.axvline(incident, label="incident", color="tab:red", linestyle="--", linewidth=0.9)
    shown = [value for _, values in series.values() for value in values if abs(value) < float("inf")]
    if shown and min(shown) > 0 and max(shown) > 50 * min(shown):
        axes.set_yscale("log")
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if len(axes.lines) > 1:
        axes.legend(fontsize=8, frameon=False)


if __name__ == "__main__":
    os.nice(19)  # a plot may come late; training is not to wait for a core
    with suppress(EOFError):
        while True:
            pickle.dump(png(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()
