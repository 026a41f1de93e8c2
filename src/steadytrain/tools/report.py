"""`steadytrain report`."""

import re
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadytrain.app.saved_config import describe
from steadytrain.engine.hardware import DEFAULT_THREADS
from steadytrain.errors import UsageError
from steadytrain.improvement import is_step_tag
from steadytrain.limits import CONFIG_BYTES, read_limited
from steadytrain.loggers.metrics import read_metrics, tags_of
from steadytrain.plotting import Mark
from steadytrain.recorder.incidents import read_incident
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import step_folders
from steadytrain.sweeps.folder import SweepFolder
from steadytrain.sweeps.leaderboard import Leaderboard, publish_ranking, show
from steadytrain.tools.page import Page

# By tag: the steps, and the values.
_Curves = dict[str, tuple[list[float], list[float]]]
_OVERLAID_JOBS = 10


def main(options: Namespace) -> None:
    sweep = SweepFolder(options.run)
    if sweep.exists():
        sweep.owner.check_links(options.trust)
        page, summary = _sweep_report(sweep)
    else:
        page, summary = _run_report(RunFolder.existing(options.run, options.trust))
    page.save(sweep.path / "report.html")
    print(f"{summary}\n\nReport: {sweep.path / 'report.html'}")


def _curves(folder: RunFolder) -> _Curves:
    curves: _Curves = defaultdict(lambda: ([], []))
    for line in read_metrics(folder.metrics):
        for tag, value in tags_of(line).items():
            curves[tag][0].append(line["step"])
            curves[tag][1].append(value)
    return dict(curves)


def _run_report(folder: RunFolder) -> tuple[Page, str]:
    record, curves = folder.record(), _curves(folder)
    incidents = {path: read_incident(path) for path in step_folders(folder.incidents).values()}
    marks: list[Mark] = [(report["step"], "incident", "tab:red") for report in incidents.values()]
    marks += [(resume["step"], "resume", "tab:gray") for resume in record.get("resumes", ())]
    steps, averaging = curves.get("optimizer/averaging", ([], []))
    marks += [(steps[averaging.index(1)], "NT-ASGD switch", "tab:green")] if 1 in averaging else []
    facts = _facts(folder, record, len(incidents))
    page = Page(folder.path.name)
    page.table(facts)

    def chart(title: str, *tags: str) -> None:
        if series := {tag: curves[tag] for tag in tags if tag in curves}:
            page.chart(series, "step", title, marks)

    page.text("Curves", "h2")
    sets = [
        prefix for prefix in dict.fromkeys(tag.partition("/")[0] for tag in curves) if prefix[:3] == "val"
    ]
    names = (
        tag[4:] for tag in curves if tag.startswith("val/") and not is_step_tag(tag) and tag != "val/bpc"
    )
    for name in dict.fromkeys(("loss", *names)):
        tags = [f"{prefix}/{name}" for prefix in ("train", *sets)]
        chart("Loss" if name == "loss" else name, *(one for tag in tags for one in (f"{tag}_step", tag)))
    for tag in curves:
        if match := re.fullmatch(r"train/([^/]+)/loss", tag):
            chart(f"Loss of {match[1]}", f"{tag}_step", tag)
    chart("Learning rate", *(tag for tag in curves if tag.startswith("train/lr")))
    chart("Gradient norm", *(tag for tag in curves if re.fullmatch(r"train/([^/]+/)?grad_norm", tag)))
    if driven := [tag for tag in curves if tag.startswith("policy/") and f"{tag}_step" not in curves]:
        page.text("Policy values", "h2")
        for tag in driven:
            chart(tag, tag)
    page.text("Time and memory", "h2")
    _add_time(page, curves)
    chart("Seconds per step", "time/step")
    chart(
        "Memory (MB)", *(tag for tag in curves if tag.startswith("memory/") and f"{tag}_step" not in curves)
    )
    if resumes := record.get("resumes"):
        page.text("Resumes", "h2")
        page.table(
            [(one["step"], one["time"], describe(one["changes"], 100) or "none") for one in resumes],
            ("Step", "Time", "Changes"),
        )
    page.text("Incidents", "h2")
    for path, report in incidents.items():
        _add_incident(page, path, report)
    if not incidents:
        page.text("None.")
    page.text("Config", "h2")
    page.details("config.yaml", read_limited(folder.config, CONFIG_BYTES))
    return page, "\n".join(f"{name}: {value}" for name, value in facts)


def _facts(folder: RunFolder, record: dict[str, Any], incidents: int) -> list[tuple[str, Any]]:
    status, best = record.get("status", "not started"), record.get("best")
    if status == "running" and not folder.lock.is_held():
        status = "killed; it can be resumed"
    final = [
        f"{tag} {float(value):.5g}"
        for tag, value in record.get("metrics", {}).items()
        if tag.startswith(("val/", "val_", "test/"))
    ]
    facts = {
        "Status": status + (f" ({record['reason']})" if record.get("reason") else ""),
        "Reached": f"step {record.get('step', 0)}, epoch {record.get('epoch', 0)}",
        "Best": best and f"{best['metric']} {float(best['value']):.5g} at step {best['step']}",
        "Final": ", ".join(final),
        "Incidents": str(incidents),
        "Branch of": (branch := record.get("branch")) and f"{branch['parent']} at step {branch['step']}",
        "Command": record.get("provenance", {}).get("command"),
        "Commit": record.get("provenance", {}).get("git_commit"),
    }
    return [(name, value) for name, value in facts.items() if value]


def _add_time(page: Page, curves: _Curves) -> None:
    if "time/epoch" not in curves:
        return
    total = {tag[5:]: sum(values) for tag, (_, values) in curves.items() if tag.startswith("time/")}
    spent = {
        "Forward, backward and update": total["total_train_step"],
        "Waiting for batches": total["total_batch_iter"],
        "Logging and policies": total["train"] - total["total_train_step"] - total["total_batch_iter"],
        "Validation": total["validation"],
        "Waiting for checkpoints": total["checkpoint"],
    }
    rows = [(name, f"{seconds:,.2f}", f"{seconds / total['epoch']:.1%}") for name, seconds in spent.items()]
    page.table(rows, ("Where the time went", "Seconds", "Share"))


def _add_incident(page: Page, path: Path, report: dict[str, Any]) -> None:
    page.text(f"Step {report['step']}: {report['reason']}", "h3")
    highest = ", ".join(f"{one['sample']} ({show(one['loss'])})" for one in report["highest_losses"])
    page.table(
        [
            ("Action", report["action"]),
            ("Samples with the highest loss", highest),
            ("Diagnose with", f"replay={path}"),
        ]
    )
    with suppress(OSError):
        page.details("The batch", (path / "batch.txt").read_text(encoding="utf-8"))
        page.image((path / "loss.png").read_bytes(), "The loss around the incident")


def _sweep_report(sweep: SweepFolder) -> tuple[Page, str]:
    board = Leaderboard(sweep.jobs())
    if not board.jobs:
        raise UsageError(f"No job of the sweep in {sweep.path} has started yet.")
    page = Page(sweep.path.name)
    header, *rows = (row[:-1] for row in board.table())
    page.table(rows, header)
    page.text("\n".join(board.winner(DEFAULT_THREADS)), "pre")
    if problems := board.problems():
        page.text("Jobs without a result", "h2")
        page.text("\n".join(problems), "pre")
    jobs = [*(job for row in board.rows for job in row.jobs), *board.unranked]
    page.text("Curves" + (f" of the first {_OVERLAID_JOBS} jobs" if len(jobs) > _OVERLAID_JOBS else ""), "h2")
    curves = {board.label(job): _curves(job.folder) for job in jobs[:_OVERLAID_JOBS]}
    for tag in dict.fromkeys((board.metric, "val/loss", "train/loss")):
        if series := {label: each[tag] for label, each in curves.items() if tag in each}:
            page.chart(series, "step", tag)
    return page, publish_ranking(sweep, DEFAULT_THREADS)
