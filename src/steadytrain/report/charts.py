"""The part of a page that is drawn: its controls, its charts, the table of runs, and the data for page.js."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from steadytrain.config.saved import describe
from steadytrain.loggers.curves import Curve
from steadytrain.ranking.results import Result
from steadytrain.ranking.rows import Row
from steadytrain.recorder.incidents import list_incidents
from steadytrain.report.comparison import Comparison
from steadytrain.report.curves import clock, curves_of, evenly, fitted, for_each_run, skipped_so_far
from steadytrain.report.diagnosis import Incident
from steadytrain.report.differences import VERSION
from steadytrain.report.formats import Table
from steadytrain.report.layers import STATISTICS, heat_maps
from steadytrain.report.media import add_media
from steadytrain.report.page import Page
from steadytrain.runs.settings import EARLIER, can_matter

_CURVES_BYTES = 12 * 10**6  # of all runs together; Plotly takes 5 MB more
_MARKED_INCIDENTS = 10_000  # of all runs together. The table of runs counts the rest too.
_SECTIONS = {"Policy values": ("policy/",), "Time and memory": ("time/", "speed/", "memory/")}
_SKIPPED = "Skipped steps so far"


def add_charts_of_one(
    page: Page, result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]
) -> None:
    """Adds a single run's charts and media. Related tags share a chart, as train/loss and val/loss do."""
    run = {"name": result.folder.path.name, "setting": 0, **_drawn(result, curves, incidents, 1)}
    maps = heat_maps(curves)
    page.data = {"runs": [run | {"layers": maps}]}
    page.controls(has_repeats=False)
    sections = _curve_charts([run], {result.criterion.metric})
    page.charts("Curves", sections.pop("Curves"))
    page.charts("Layers", {STATISTICS[name]: {"statistic": name} for name in maps})
    add_media(page, result)
    for heading, charts in sections.items():
        page.charts(heading, charts)


def add_charts_of_many(page: Page, comparison: Comparison) -> None:
    """Adds a chart for each tag, then the scores against each setting, and then the table of runs."""
    rows = [(at, row) for at, board in enumerate(comparison.boards) for row in board.best_first]
    placed = [
        (board, number, row, job)
        for number, (board, row) in enumerate(rows)
        for job in sorted(row.jobs, key=lambda job: [text.zfill(20) for text in job.repeat])
        if job.config
    ]
    if not (results := [job for *_, job in placed]):
        return
    drawn = for_each_run(_read, results, len(results))
    runs = [
        {
            "name": comparison.name_of(job),
            "setting": number,
            "settingName": _legend_name(comparison, row),
            "settings": comparison.cells_of(job),
            "changedAt": job.changed_at,
            # An outdated run, or the second of one repeat, has no part in its setting's mean.
            "isSpare": bool(row.drawn) and job not in row.drawn,
            "score": _plotted_score(job, row),
            "scoredAt": row.step,
            "board": board,
            **own,
        }
        for (board, number, row, job), own in zip(placed, drawn, strict=True)
    ]
    page.data = {"runs": runs}
    page.controls(has_repeats=len(rows) < len(runs))
    sections = _curve_charts(runs, {board.metric for board in comparison.boards})
    page.charts("Curves", sections.pop("Curves"))
    page.charts("Scores", dict(_score_charts(comparison, runs)))
    page.text(f"{len(runs)} runs", "h2")
    page.table(_table_of_runs(comparison, results, runs), "runs")
    for heading, charts in sections.items():
        page.charts(heading, charts)


def _legend_name(comparison: Comparison, row: Row) -> str:
    """Returns a setting's name, after that of its run if the user has chosen one for it."""
    label, name = comparison.label_of(row.jobs[0]), comparison.name_of(row.jobs[0])
    is_users_name = name == row.jobs[0].folder.path.name and not (row.jobs[1:] or comparison.is_one_sweep)
    return f"{name}: {label}" if is_users_name else label


def _read(result: Result, among: int) -> dict[str, Any]:
    return _drawn(result, curves_of(result), list_incidents(result.folder), among)


def _drawn(
    result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident], among: int
) -> dict[str, Any]:
    """Returns a run's thinned curves, its clock and its marks, in its share of the page's room."""
    shown = {tag: curve for tag, curve in curves.items() if _is_shown(tag, curves)}
    last = max((int(curve.steps[-1]) for curve in curves.values()), default=0)
    # The step that ends a diverged run is marked as skipped too.
    if skipped := skipped_so_far(curves, result.record.step if result.status == "diverged" else last):
        shown[_SKIPPED] = skipped
    if pauses := sorted(pause for pause in result.at_sweeps_pauses.items() if pause[0] > result.changed_at):
        shown[f"Best {result.criterion.metric} at the sweep's pauses"] = Curve(*np.array(pauses).T)
    marked = [incidents[at] for at in evenly(len(incidents), max(1, _MARKED_INCIDENTS // among))]
    marks = [
        *_marks(result, curves),
        *((incident["step"], "incident", _in_short(incident)) for incident in marked),
    ]
    return {
        "curves": fitted(shown, _CURVES_BYTES // among),
        "clock": clock(curves),
        "marks": [{"step": step, "kind": kind, "text": text} for step, kind, text in marks],
        "incidents": len(incidents),
    }


def _in_short(incident: Incident) -> str:
    layer = incident.get("layer")
    return f"{incident['reason']} ({incident['action']})" + (f", in {layer}" if layer else "")


def _is_shown(tag: str, tags: Mapping[str, Curve]) -> bool:
    """Returns whether a tag is drawn as a line. A layer's is not, nor one that only repeats another chart."""
    if tag.endswith("_step") and tag.startswith(tuple(f"layers/{name}/" for name in STATISTICS)):
        return False
    if tag.startswith(("memory/", "policy/")):
        return f"{tag}_step" not in tags
    repeating = r"(time|best)/.*|[^/]*/bpc(_step)?|train/skipped_steps?"
    return tag in ("time/step", "time/epoch") or not re.fullmatch(repeating, tag)


def _marks(result: Result, curves: Mapping[str, Curve]) -> Iterator[tuple[int, str, str]]:
    """Yields the step, kind and text of each branch and resume, and of the start of averaging."""
    branch = result.record.branch
    for number, resume in enumerate(result.record.resumes):
        if branch and number == branch.inherited_resumes:
            yield resume.step, "branch", f"from {branch.parent}. {describe(resume.changes)}"
        elif resume.step:
            yield resume.step, "resume", describe(resume.changes)
    if (averaging := curves.get("optimizer/averaging")) and averaging.values.any():
        yield int(averaging.steps[averaging.values.argmax()]), "averaging", "the optimizer starts to average"


def _plotted_score(job: Result, row: Row) -> float | None:
    score = next((score for counted, score in row.results if counted is job), math.nan)
    return score if math.isfinite(score) else None


def _table_of_runs(
    comparison: Comparison, results: Sequence[Result], runs: Sequence[Mapping[str, Any]]
) -> Table:
    """Returns a row for each run, whose best score has the step that gave it, beside the step that it has reached."""
    metric, *others = {result.criterion.metric for result in results}
    lines = []
    for result, run in zip(results, runs, strict=True):
        is_dropped, best = (
            result.status == "paused" and result.dropped_at == result.record.step,
            result.best_so_far,
        )
        lines.append(
            {
                "run": run["name"],
                "status": "dropped" if is_dropped else result.status,
                "reached step": result.record.step,
                "metric": result.criterion.metric if others else None,
                "best" if others else f"best {metric}": best and best["value"],
                "at step": best and best["step"],
                "incidents": run["incidents"] or None,
                **run["settings"],
            }
        )
    header = [name for name in lines[0] if any(line[name] is not None for line in lines)]
    return Table(header, [[line[name] for name in header] for line in lines])


def _score_charts(comparison: Comparison, runs: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields a chart for each key that can matter, and that has several values among a board's scores."""
    for number, board in enumerate(comparison.boards):
        scored = [run["settings"] for run in runs if run["board"] == number and run["score"] is not None]
        for key in (key for key in board.columns if can_matter(key) and key not in (EARLIER, VERSION)):
            if len({settings.get(key) for settings in scored} - {None}) > 1:
                title = ", ".join(
                    filter(None, [f"Best {board.metric} against {key}", comparison.title_of(board)])
                )
                yield title, {"board": number, "key": key, "label": f"best {board.metric}"}


def _curve_charts(runs: Sequence[Mapping[str, Any]], metrics: set[str]) -> dict[str, dict[str, Any]]:
    """Returns the charts of curves, by section and title."""

    def place(tag: str) -> tuple[bool, ...]:
        is_val, is_by_step = tag.startswith("val"), "_step" in tag
        return tag not in metrics, not tag.startswith("Best "), "loss" not in tag, not is_val, is_by_step

    sections: dict[str, dict[str, Any]] = {name: {} for name in ("Curves", *_SECTIONS)}
    for tag in sorted(dict.fromkeys(tag for run in runs for tag in run["curves"]), key=place):
        section = next((name for name, starts in _SECTIONS.items() if tag.startswith(starts)), "Curves")
        title = tag if runs[1:] else _family(tag)
        label = "steps" if tag == _SKIPPED else title.partition(" at the sweep")[0]
        sections[section].setdefault(title, {"tags": [], "label": label, "isCount": tag == _SKIPPED})[
            "tags"
        ].append(tag)
    return sections


def _family(tag: str) -> str:
    """Returns the title of the chart that a tag shares with its related tags."""
    if re.match("train/lr(/|$)", tag):
        return "Learning rate"
    if re.fullmatch("train/([^/]+/)?grad_norm", tag):
        return "Gradient norm"
    if tag.startswith("memory/"):
        return "Memory (MB)"
    if match := re.fullmatch(r"(?:train|val|val_[^/]+)/(.+?)(?:_step(/.*)?)?", tag):
        name = match[1] + (match[2] or "")
        return "Loss" if name == "loss" else name
    return {"time/step": "Seconds per step", "time/epoch": "Seconds per epoch"}.get(tag, tag)
