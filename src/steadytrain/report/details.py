"""What only a single run's page has: its facts, where its time went, its resumes, its incidents and its config."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress

from steadytrain.config.saved import describe
from steadytrain.files.limits import CONFIG_BYTES
from steadytrain.files.tables import show
from steadytrain.loggers.curves import Curve
from steadytrain.ranking.results import Result
from steadytrain.report.diagnosis import Incident, count_of, suspects_of
from steadytrain.report.formats import Figure, Table
from steadytrain.report.page import Page, Picture
from steadytrain.runs import checksums

_LISTED_INCIDENTS = 1000


def facts_of(
    result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]
) -> list[tuple[str, str]]:
    """Returns the rows of the table under a run's answer: its status, scores and origin."""
    record, status, best, kept = result.record, result.status, result.best_so_far, result.record.best
    first = next(iter(record.starts[record.branch.inherited_resumes + 1 if record.branch else 0 :]), None)
    reason = "it can be resumed" if status == "killed" else record.reason
    facts = {
        "Status": status + (f" ({reason})" if reason else ""),
        "Reached": f"step {record.step}, epoch {record.epoch}",
        "Best": best and f"{best['metric']} {best['value']:.5g} at step {best['step']}",
        "Before the change": kept != result.best
        and kept
        and f"{kept['metric']} {kept['value']:.5g} at step {kept['step']}, whose weights the test and the tools take",
        **_scores_by_weights(result, curves),
        "Incidents": count_of(result, incidents).rpartition(" ")[0],
        "Branch of": (branch := record.branch) and f"{branch.parent} at step {branch.step}",
        "Command": first and first.command,
        "Commit": first and first.git_commit,
    }
    return [(name, value) for name, value in facts.items() if value]


def _scores_by_weights(result: Result, curves: Mapping[str, Curve]) -> dict[str, str]:
    """Returns a line of scores each for the best, the tested and the last validated weights, where they differ."""
    record, best = result.record, result.best_so_far["step"] if result.best_so_far else None
    validated = {tag: curve for tag, curve in curves.items() if tag.startswith(("val/", "val_"))}
    last = max((int(curve.steps[-1]) for curve in validated.values()), default=record.step)
    test = {tag: value for tag, value in record.metrics.items() if tag.startswith("test/")}
    lines, named = {}, {"best": best, "last" if last == record.step else "last validated": last}
    for step in dict.fromkeys(step for step in (best, record.tested_step, last) if step is not None):
        scores = {
            tag: curve.values[curve.steps == step][-1]
            for tag, curve in validated.items()
            if step in curve.steps
        }
        if step == best:
            scores = {
                tag: value
                for tag, value in result.scores.items()
                if tag.startswith(("val/", "val_", "test/"))
            }
            scores = {
                tag: value
                for tag, value in scores.items()
                if not (tag in test and result.was_tested_elsewhere)
            }
            scores = dict(sorted(scores.items(), key=lambda item: item[0].startswith("test/")))
        scores |= test if step == record.tested_step else {}
        roles = " and ".join(name for name, at in named.items() if at == step) or "tested"
        lines[f"{roles.capitalize()} weights, of step {step}"] = ", ".join(
            f"{tag} {value:.5g}" for tag, value in scores.items()
        )
    return lines


def add_details(
    page: Page, result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]
) -> None:
    """Adds the sections that end a run's page: time, resumes, incidents and config."""
    _add_time(page, curves)
    if resumes := result.record.resumes:
        page.text("Resumes", "h2")
        rows = [(resume.step, resume.time, describe(resume.changes, 100) or "none") for resume in resumes]
        page.table(Table(("step", "time", "changes"), rows), "resumes")
    if incidents:
        _add_incidents(page, result, incidents)
    page.text("Config", "h2")
    page.details("config.yaml", checksums.read_text(result.folder.standing_config, CONFIG_BYTES))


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
    rows = [
        (name, Figure(f"{seconds:.2f}"), Figure(f"{100 * seconds / total['epoch']:.1f}"))
        for name, seconds in spent.items()
    ]
    page.text("Where the time went", "h2")
    page.table(Table(("part", "seconds", "per cent"), rows), "time")


def _add_incidents(page: Page, result: Result, incidents: Sequence[Incident]) -> None:
    page.text("Incidents", "h2")
    kept = [incident for incident in incidents if "path" in incident]
    notes = [f"The run had {count_of(result, incidents)}."]
    notes += (
        [f"The evidence of {len(kept)} is kept, as policy.spike.max_incidents says."]
        if incidents[len(kept) :]
        else []
    )
    notes += (
        [f"The first {_LISTED_INCIDENTS:,} are listed here, and all in incidents.jsonl."]
        if incidents[_LISTED_INCIDENTS:]
        else []
    )
    header = ["step", "reason", "action", *["layer"] * any(incident["layer"] for incident in incidents)]
    rows = [[incident[key] for key in header] for incident in incidents[:_LISTED_INCIDENTS]]
    page.table(Table(header, rows, [" ".join(notes)]), "incidents")
    for incident in kept:
        path = incident["path"]
        page.text(f"Step {incident['step']}: {incident['reason']}", "h3")
        suspects = ", ".join(
            f"{sample} (loss {show(loss)})" for sample, loss in suspects_of(incident).items()
        )
        page.facts([("Samples that stand out", suspects or "none"), ("Diagnose with", f"replay={path}")])
        with suppress(OSError):
            page.details("The batch", checksums.read_text(path / "batch.txt"))
            checksums.check(path / "loss.png", plot := (path / "loss.png").read_bytes())
            page.picture(Picture(base64.b64encode(plot).decode(), "The loss around the incident"))
