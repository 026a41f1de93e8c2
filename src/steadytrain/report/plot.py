"""`steadytrain plot`, which draws one tag's curves as a figure for a column of a paper."""

import logging
import math
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadytrain.cli.destination import Destination
from steadytrain.cli.gathering import gather
from steadytrain.cli.options import add_runs, at_least_one, ranged
from steadytrain.errors import UsageError, suggest
from steadytrain.files.tables import printable
from steadytrain.loggers.curves import Curve
from steadytrain.ranking.leaderboard import some_of
from steadytrain.ranking.results import Result
from steadytrain.report.comparison import Comparison
from steadytrain.report.curves import curves_of, extremes, for_each_run

# Okabe and Ito's colours, which stay apart with each common kind of colour blindness. Their yellow is too pale.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))
_GREY = "#b4b4b4"
_NAMED = len(_COLOURS) * len(_DASHES)  # settings with a style of their own
_FORMATS = {
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
    ".png": {},
}  # no date, so a redraw is no diff
_STRETCHES = 600  # about two for each dot of a column's width
_FONT_POINTS, _SIGNS_PER_INCH = 8, 18
_STYLE = {
    "font.size": _FONT_POINTS,
    "legend.fontsize": _FONT_POINTS - 1,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    # Publishers refuse Type 3 fonts, and text that stays text can be edited.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "steadytrain",
    "savefig.dpi": 300,
}


class _Setting(NamedTuple):
    """What is drawn of one setting."""

    label: str
    repeats: list[tuple[Result, Curve]]


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_runs(parser)
    parser.add_argument("--tag", required=True, help="such as val/loss")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.pdf|svg|png")
    parser.add_argument("--scale", choices=("auto", "linear", "log"), default="auto", help="of the y axis")
    parser.add_argument("--limits", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of the y axis")
    parser.add_argument(
        "--smooth", type=at_least_one, default=1, metavar="N", help="average each N logged values"
    )
    inches = ranged(float, lambda value: 2 <= value <= 20, "from 2 to 20")
    parser.add_argument(
        "--width", type=inches, default=3.25, metavar="INCHES", help="default: 3.25, one of two columns"
    )
    parser.add_argument("--ylabel", metavar="TEXT", help="default: the tag")


def main(options: Namespace) -> None:
    """Writes the figure, and prints what its caption should say."""
    if (kind := options.output.suffix.lower()) not in _FORMATS:
        raise UsageError(f"--output must end in .pdf, .svg or .png, and {options.output} does not.")
    if options.limits and not -math.inf < options.limits[0] < options.limits[1] < math.inf:
        raise UsageError("--limits takes two numbers, the lower first.")
    if options.limits and options.scale == "log" and options.limits[0] <= 0:
        raise UsageError("--scale log needs --limits above zero.")
    comparison = Comparison(gather(options.runs, options.trust))
    destination = Destination(
        options.output, [result.folder for result in comparison.results if result.config]
    )
    settings, notes = _settings(comparison, options.tag, options.smooth)

    import matplotlib  # slow to import

    logging.getLogger("fontTools").setLevel(logging.WARNING)  # It would list every glyph that it embeds.
    with matplotlib.rc_context(_STYLE), destination.open() as file:  # type: ignore[arg-type]
        _figure(settings, options).savefig(file, format=kind[1:], metadata=_FORMATS[kind])
    print(*map(printable, [*_caption(settings, options), *notes]), f"Wrote {options.output}", sep="\n")


def _read(result: Result, tag: str) -> tuple[Curve | None, list[str]]:
    curves = curves_of(result)
    return curves.get(tag), list(curves)


def _settings(comparison: Comparison, tag: str, smooth: int) -> tuple[list[_Setting], list[str]]:
    """Returns the settings that have the tag, best first, and notes on the runs that are not drawn."""
    results = [result for result in comparison.results if result.config and result.status != "outdated"]
    read = for_each_run(_read, results, tag)
    curves = {result.folder.path: curve for result, (curve, _) in zip(results, read, strict=True) if curve}
    if curves and not any(np.isfinite(curve.values).any() for curve in curves.values()):
        raise UsageError(f"--tag: no value of {tag} is a finite number. `steadytrain report` says more.")
    if not curves:
        if tag.startswith("test/"):
            raise UsageError(f"--tag: {tag} is scored once, and has no curve. `steadytrain table` shows it.")
        raise UsageError(
            f"--tag: no run has logged {tag}. {suggest(tag, {known for _, tags in read for known in tags})}"
        )
    settings = []
    for board in comparison.boards:
        for row in board.best_first:
            drawn = [job for job in row.drawn if job.folder.path in curves]
            if repeats := [
                (job, _averaged(curves[job.folder.path], smooth, job.changed_at)) for job in drawn
            ]:
                settings.append(_Setting(comparison.label_of(row.jobs[0]), repeats))
    absent = [
        f"{comparison.name_of(run)} ({run.status})"
        for run in comparison.results
        if run.folder.path not in curves
    ]
    return settings, [
        *comparison.notes,
        *([f"Not drawn, for lack of {tag}: {some_of(absent, 5)}."] if absent else []),
    ]


def _averaged(curve: Curve, size: int, changed_at: int) -> Curve:
    """Returns the mean of each `size` points in turn, at their mean step. No mean reaches across a change."""
    first_own, total = int(np.searchsorted(curve.steps, changed_at, "right")), len(curve.steps)
    starts = np.array([*range(0, first_own, size), *range(first_own, total, size)])
    sizes = np.diff([*starts, total])
    return Curve(*(np.add.reduceat(column, starts) / sizes for column in curve))


def _figure(settings: Sequence[_Setting], options: Namespace) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    named = settings if len(settings) <= _NAMED else settings[: len(_COLOURS)]
    entries = [(setting.label, _style(at)) for at, setting in enumerate(named)]
    entries += (
        [(f"{len(settings) - len(named)} other settings", {"color": _GREY})] if settings[len(named) :] else []
    )
    room = int(options.width * _SIGNS_PER_INCH)
    labels = [
        "\n".join(textwrap.wrap(printable(label), room - 6, break_on_hyphens=False)) for label, _ in entries
    ]
    columns = max(
        1, min(len(labels), room // (6 + max(len(line) for label in labels for line in label.split("\n"))))
    )
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure = Figure(
        figsize=(options.width, min(0.65 * options.width, 3) + 0.145 * lines), layout="constrained"
    )
    axes = figure.subplots()
    for at, setting in reversed(list(enumerate(settings))):  # the best on top
        _draw(axes, setting, _style(at) if at < len(named) else {"color": _GREY})

    values = np.concatenate([curve.values for setting in settings for _, curve in setting.repeats])
    values = values[np.isfinite(values)]
    is_positive = len(values) and values.min() > 0
    if options.scale == "log" and not is_positive:
        raise UsageError(f"--scale log needs values above zero, and {options.tag} has others.")
    spans_widely = is_positive and values.max() > 20 * np.median(values) and not options.limits
    axes.set_yscale(
        "log" if options.scale == "log" or (options.scale == "auto" and spans_widely) else "linear"
    )
    axes.set_ylim(options.limits)
    axes.set_xlabel("step")
    smoothed = " (smoothed)" if options.smooth > 1 else ""
    axes.set_ylabel(printable(options.ylabel or options.tag + smoothed), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(int(1.7 * options.width), integer=True, steps=[1, 2, 5, 10]))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(linewidth=0.4, alpha=0.35)
    handles = [Line2D([], [], linewidth=1.2, **style) for _, style in entries]
    legend = figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        labelspacing=0.3,
        columnspacing=1.2,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A dollar sign in a setting is no formula.
    return figure


def _style(index: int) -> dict[str, Any]:
    """Returns a style in which neighbours differ in both colour and dashes, so that they also do in grey print."""
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def _draw(axes: Any, setting: _Setting, style: dict[str, Any]) -> None:
    """Draws the mean in a band while all repeats last. A mean of the survivors would jump, so each goes on alone."""

    def line(curve: Curve, **changes: Any) -> None:
        curve = curve.where(extremes(curve, _STRETCHES))
        marker = "o" if len(curve.steps) == 1 else None
        axes.plot(*curve, **{"linewidth": 1.2, "marker": marker, "markersize": 2.5} | style | changes)

    changed_at = max(result.changed_at for result, _ in setting.repeats)
    curves = [curve.where(np.isfinite(curve.values)) for _, curve in setting.repeats]
    if not (curves := [curve for curve in curves if len(curve.steps)]):
        return
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    columns = np.array([np.interp(steps, *curve) for curve in curves])
    mean, is_own = Curve(steps, columns.mean(0)), steps > changed_at
    if not is_own.all():
        line(mean.where(~is_own), color=_GREY, linestyle="-", zorder=1)
        is_own[(~is_own).sum() - 1] = True  # so that the line begins where it parts
    if curves[1:] and is_own.any():
        low, high = (Curve(steps, pick(columns, 0)).where(is_own) for pick in (np.min, np.max))
        kept = np.union1d(extremes(low, _STRETCHES), extremes(high, _STRETCHES))
        axes.fill_between(*low.where(kept), high.values[kept], color=style["color"], alpha=0.18, linewidth=0)
    line(mean.where(is_own))
    for curve in curves if curves[1:] else ():
        if curve.steps[-1] > last:
            line(curve.where(curve.steps >= curve.steps[curve.steps <= last].max(initial=0)), linewidth=0.5)
    for result, curve in setting.repeats:
        if result.has_broken_off and (is_finite := np.isfinite(curve.values)).any():
            axes.plot(*curve.where(np.flatnonzero(is_finite)[-1:]), "x", color=style["color"], markersize=4)


def _caption(settings: Sequence[_Setting], options: Namespace) -> list[str]:
    counts = sorted({len(setting.repeats) for setting in settings})
    results = [result for setting in settings for result, _ in setting.repeats]
    repeats = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
    sentences = {
        f"A line is the mean of {repeats} repeats, in a band from the lowest to the highest.": counts[-1] > 1,
        "Where one repeat has ended, the others go on as thin lines.": any(
            len({curve.steps[-1] for _, curve in setting.repeats}) > 1 for setting in settings
        ),
        f"Each point is the mean of up to {options.smooth} logged values.": options.smooth > 1,
        "A line is grey while its run still had other settings.": any(
            result.changed_at for result in results
        ),
        "A cross marks a run that diverged or failed.": any(result.has_broken_off for result in results),
    }
    return [sentence for sentence, applies in sentences.items() if applies]
