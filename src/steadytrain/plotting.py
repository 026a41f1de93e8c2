"""Line charts without a display or pyplot's global state."""

from collections.abc import Mapping, Sequence
from typing import Any

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
Mark = tuple[float, str, str]  # position, label, colour


def new_figure(panels: int = 1, width: float = 6.4, height: float = 3.2) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # slow to import, and most runs need it only at their end

    figure = Figure(figsize=(width, height * panels), layout="constrained")
    return figure, figure.subplots(panels, squeeze=False)[:, 0]


def draw(axes: Any, series: Series, x_label: str, title: str, marks: Sequence[Mark] = ()) -> None:
    from matplotlib.ticker import MaxNLocator

    lines, labels = [], []
    for label, (positions, values) in series.items():
        lines += axes.plot(positions, values, linewidth=1.2, marker="." if len(values) < 40 else None)
        labels.append(label)
    for position, label, colour in marks:
        line = axes.axvline(position, color=colour, linestyle="--", linewidth=0.9)
        if label not in labels:
            lines.append(line)
            labels.append(label)
    shown = [value for _, values in series.values() for value in values if abs(value) < float("inf")]
    if shown and min(shown) > 0 and max(shown) > 50 * min(shown):
        axes.set_yscale("log")
    # Labels may be users' text, in which "$" must not start a formula.
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if len(labels) > 1:
        for text in axes.legend(lines, labels, fontsize=8, frameon=False).get_texts():
            text.set_parse_math(False)
