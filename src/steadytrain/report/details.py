"""What only a single run's page has: its facts, logged images and text, times, resumes, incidents and config."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.config.saved import describe
from steadytrain.files.limits import CONFIG_BYTES
from steadytrain.files.tables import show
from steadytrain.loggers.media import read_records
from steadytrain.recorder.incidents import read_incident
from steadytrain.report.curves import Curve
from steadytrain.report.entries import status_of
from steadytrain.report.page import Page
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.folder import step_folders
from steadytrain.runs.record import RunRecord

_MEDIA_BYTES, _MEDIA_PER_TAG = 8 * 10**6, 20


def facts_of(folder: RunFolder, curves: Mapping[str, Curve]) -> list[tuple[str, str]]:
    """Returns the rows of the table that opens a run's page: its status, scores and origin."""
    record = folder.record()
    status, best = status_of(folder, record), record.best
    reason = "it can be resumed" if status == "killed" else record.reason
    facts = {
        "Status": status + (f" ({reason})" if reason else ""),
        "Reached": f"step {record.step}, epoch {record.epoch}",
        "Best": best and f"{best['metric']} {float(best['value']):.5g} at step {best['step']}",
        **_scores_by_weights(folder, record, curves),
        "Incidents": str(len(step_folders(folder.incidents))),
        "Branch of": (branch := record.branch) and f"{branch.parent} at step {branch.step}",
        "Command": record.provenance and record.provenance.command,
        "Commit": record.provenance and record.provenance.git_commit,
    }
    return [(name, value) for name, value in facts.items() if value]


def _scores_by_weights(folder: RunFolder, record: RunRecord, curves: Mapping[str, Curve]) -> dict[str, str]:
    """Returns a line of scores each for the best, the tested and the last validated weights, where they differ."""
    validated = {tag: curve for tag, curve in curves.items() if tag.startswith(("val/", "val_"))}
    best = record.best["step"] if record.best else None
    last = max((int(curve.steps[-1]) for curve in validated.values()), default=record.step)
    tested = record.tested_step
    test = {tag: value for tag, value in record.metrics.items() if tag.startswith("test/")}
    lines, named = {}, {"best": best, "last" if last == record.step else "last validated": last}
    for step in dict.fromkeys((best, tested, last)):
        scores = {
            tag: curve.values[curve.steps == step][-1]
            for tag, curve in validated.items()
            if step in curve.steps
        }
        roles = " and ".join(name for name, at in named.items() if at == step) or "tested"
        lines[f"{roles.capitalize()} weights, of step {step}"] = ", ".join(
            f"{tag} {float(value):.5g}" for tag, value in (scores | (test if step == tested else {})).items()
        )
    return lines


def add_details(page: Page, folder: RunFolder, curves: Mapping[str, Curve]) -> None:
    """Adds the sections that follow the charts: time, images and text, resumes, incidents and config."""
    _add_time(page, curves)
    _add_media(page, folder)
    if resumes := folder.record().resumes:
        page.text("Resumes", "h2")
        page.table(
            [(resume.step, resume.time, describe(resume.changes, 100) or "none") for resume in resumes],
            ("Step", "Time", "Changes"),
        )
    page.text("Incidents", "h2")
    for path in (incidents := step_folders(folder.incidents)).values():
        _add_incident(page, path, read_incident(path))
    if not incidents:
        page.text("None.")
    page.text("Config", "h2")
    page.details("config.yaml", checksums.read_text(folder.standing_config, CONFIG_BYTES))


def _add_time(page: Page, curves: Mapping[str, Curve]) -> None:
    if "time/epoch" not in curves:
        return
    total = {tag[5:]: curve.values.sum() for tag, curve in curves.items() if tag.startswith("time/")}
    spent = {
        "Forward, backward and update": total["total_train_step"],
        "Waiting for batches": total["total_batch_iter"],
        "Logging and policies": total["train"] - total["total_train_step"] - total["total_batch_iter"],
        "Validation": total["validation"],
        "Waiting for checkpoints": total["checkpoint"],
    }
    rows = [(name, f"{seconds:,.2f}", f"{seconds / total['epoch']:.1%}") for name, seconds in spent.items()]
    page.table(rows, ("Where the time went", "Seconds", "Share"))


def _add_media(page: Page, folder: RunFolder) -> None:
    """Adds logged images and text, evenly spread over the run. If they do not all fit, the earliest are left out."""

    def logged() -> Any:
        for record in read_records(folder.media):
            yield from (
                (tag, record["step"], value)
                for tag, value in record["values"].items()
                if "edges" not in value
            )

    counts, seen, chosen = Counter(tag for tag, _, _ in logged()), Counter[str](), defaultdict(list)
    wanted = {tag: set(np.linspace(1, count, _MEDIA_PER_TAG).round()) for tag, count in counts.items()}
    for tag, step, value in logged():
        seen[tag] += 1
        if seen[tag] in wanted[tag]:
            chosen[tag].append((step, value))
    if chosen:
        page.text("Images and text", "h2")
    for tag, frames in chosen.items():
        while frames[1:] and len(str(frames)) > _MEDIA_BYTES / len(chosen):
            del frames[0]
        page.frames(tag + (f" ({len(frames)} of {counts[tag]})" if len(frames) < counts[tag] else ""), frames)


def _add_incident(page: Page, path: Path, report: dict[str, Any]) -> None:
    page.text(f"Step {report['step']}: {report['reason']}", "h3")
    highest = ", ".join(f"{entry['sample']} ({show(entry['loss'])})" for entry in report["highest_losses"])
    page.table(
        [
            ("Action", report["action"]),
            ("Samples with the highest loss", highest),
            ("Diagnose with", f"replay={path}"),
        ]
    )
    with suppress(OSError):
        page.details("The batch", checksums.read_text(path / "batch.txt"))
        checksums.check(path / "loss.png", plot := (path / "loss.png").read_bytes())
        page.image(plot, "The loss around the incident")
