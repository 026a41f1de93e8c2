"""The part of a page that is drawn: its controls, the table of runs, the charts, and the data for page.js."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from steadytrain.config.saved import describe
from steadytrain.recorder.incidents import read_incident
from steadytrain.report.curves import Curve, clock, fitted
from steadytrain.report.entries import Entry
from steadytrain.report.page import Page
from steadytrain.runs.folder import REPEAT_KEYS, step_folders

_CURVES_BYTES = 12 * 10**6  # of all runs together; Plotly takes 5 MB more
_SECTIONS = {"Policy values": ("policy/",), "Time and memory": ("time/", "speed/", "memory/")}


def add_charts(page: Page, entries: Sequence[Entry], curves: Iterable[Mapping[str, Curve]]) -> None:
    """Adds the controls, the table of runs and the charts, and sets the data that page.js draws.

    `curves` has each entry's curves. They are taken one run at a time, so that only thinned ones pile up.
    """
    settings = {
        setting: number for number, setting in enumerate(dict.fromkeys(entry.setting for entry in entries))
    }
    runs: list[dict[str, Any]] = [
        {
            "name": entry.name,
            "setting": settings[entry.setting],
            "settingName": entry.setting_name,
            "settings": entry.settings,
            "metric": entry.metric,
            "score": entry.score if _can_be_plotted(entry) else None,
            "scoredAt": entry.scored_at,
            "curves": fitted(_shown_curves(entry, run_curves), _CURVES_BYTES // len(entries)),
            "clock": clock(run_curves),
            "marks": [
                {"step": step, "kind": kind, "text": text} for step, kind, text in _marks(entry, run_curves)
            ],
        }
        for entry, run_curves in zip(entries, curves, strict=True)
    ]
    keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
    page.controls(has_repeats=len(settings) < len(entries))
    if len(entries) > 1:
        _add_table(page, entries, keys)
        _add_scores(page, entries, keys)
    _add_curves(page, list(dict.fromkeys(tag for run in runs for tag in run["curves"])), entries)
    page.data = {"runs": runs}


def _can_be_plotted(entry: Entry) -> bool:
    return (
        entry.score is not None and math.isfinite(entry.score) and entry.status not in ("failed", "diverged")
    )


def _shown_curves(entry: Entry, curves: Mapping[str, Curve]) -> dict[str, Curve]:
    shown = {tag: curve for tag, curve in curves.items() if _is_shown(tag, curves)}
    scores = entry.record.scores
    if pauses := sorted((step, score) for step, score in scores.items() if score is not None):
        shown[f"Best {entry.metric or 'score'} at the sweep's pauses"] = Curve(*np.array(pauses).T)
    return shown


def _is_shown(tag: str, tags: Mapping[str, Curve]) -> bool:
    """Returns whether a tag is drawn. Those that only repeat another tag are not."""
    if tag.startswith(("memory/", "policy/")):
        return f"{tag}_step" not in tags
    return tag in ("time/step", "time/epoch") or not re.fullmatch(r"(time|best)/.*|[^/]*/bpc(_step)?", tag)


def _marks(entry: Entry, curves: Mapping[str, Curve]) -> Iterator[tuple[int, str, str]]:
    """Yields the step, kind and text of each event that is marked on a run's curves."""
    record, branch = entry.record, entry.record.branch
    for number, resume in enumerate(record.resumes):
        if branch and number == branch.inherited_resumes:
            yield resume.step, "branch", f"from {branch.parent}. {describe(resume.changes)}"
        elif resume.step:
            yield resume.step, "resume", describe(resume.changes)
    for incident in map(read_incident, step_folders(entry.folder.incidents).values()):
        yield incident["step"], "incident", f"{incident['reason']} ({incident['action']})"
    if (averaging := curves.get("optimizer/averaging")) and averaging.values.any():
        yield int(averaging.steps[averaging.values.argmax()]), "averaging", "the optimizer starts to average"


def _add_table(page: Page, entries: Sequence[Entry], keys: Sequence[str]) -> None:
    metrics = {entry.metric for entry in entries if entry.metric}
    header = [
        "run",
        "status",
        "step",
        *([f"best {min(metrics)}"] if len(metrics) == 1 else ["best", "metric"]),
    ]
    rows = [
        [entry.name, entry.status, entry.record.step, entry.score, entry.metric][: len(header)]
        + [entry.settings.get(key) for key in keys]
        for entry in entries
    ]
    page.text(f"{len(entries)} runs", "h2")
    page.table(rows, [*header, *keys], kind="runs")


def _add_scores(page: Page, entries: Sequence[Entry], keys: Sequence[str]) -> None:
    charts = {}
    for metric in dict.fromkeys(entry.metric for entry in entries if _can_be_plotted(entry)):
        scored = [entry.settings for entry in entries if entry.metric == metric and _can_be_plotted(entry)]
        for key in keys:
            if key not in REPEAT_KEYS and len({settings[key] for settings in scored if key in settings}) > 1:
                charts[f"Best {metric} against {key}"] = {"metric": metric, "key": key}
    page.charts("Scores", charts)


def _add_curves(page: Page, tags: Sequence[str], entries: Sequence[Entry]) -> None:
    """Adds a chart for each tag. For a single run, related tags share one, as train/loss and val/loss do."""
    metrics = {entry.metric for entry in entries}

    def place(tag: str) -> tuple[bool, ...]:
        return tag not in metrics, not tag.startswith("Best "), "loss" not in tag, not tag.startswith("val")

    sections: dict[str, dict[str, Any]] = {name: {} for name in ("Curves", *_SECTIONS)}
    for tag in sorted(tags, key=place):
        section = next((name for name, starts in _SECTIONS.items() if tag.startswith(starts)), "Curves")
        title = tag if len(entries) > 1 else _family(tag)
        sections[section].setdefault(title, {"tags": []})["tags"].append(tag)
    for name, charts in sections.items():
        page.charts(name, charts)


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
