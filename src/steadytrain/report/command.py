"""`steadytrain report` writes one HTML page of charts for any runs and sweeps."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain.cli.destination import Destination
from steadytrain.cli.options import add_trust
from steadytrain.errors import UsageError, import_optional
from steadytrain.files.tables import printable
from steadytrain.hardware.devices import DEFAULT_THREADS
from steadytrain.report.charts import add_charts
from steadytrain.report.curves import read_curves
from steadytrain.report.details import add_details, facts_of
from steadytrain.report.entries import list_entries
from steadytrain.report.page import Page, is_report
from steadytrain.runs import RunFolder

if TYPE_CHECKING:  # Single runs can be reported without sweeps/.
    from steadytrain.sweeps.folder import SweepFolder
    from steadytrain.sweeps.leaderboard import Leaderboard

_TITLED_FOLDERS = 3


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_OR_SWEEP")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html, in the folder if only one is given"
    )
    add_trust(parser)


def main(options: Namespace) -> None:
    """Writes the page, and prints a summary. For a single sweep without --output, it also renews the leaderboard."""
    paths = list(dict.fromkeys(Path(os.path.abspath(RunFolder(path).path)) for path in options.runs))
    output = options.output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    sweeps = [_sweep_at(path) for path in paths if RunFolder(path).holds_sweep()]
    runs = [_run_at(path, options.trust) for path in paths if not RunFolder(path).holds_sweep()]
    destination = Destination(output, runs)
    _check_replaceable(output, is_named=options.output is not None)
    more = f" and {len(paths) - _TITLED_FOLDERS} more" if paths[_TITLED_FOLDERS:] else ""
    page = Page(", ".join(path.name for path in paths[:_TITLED_FOLDERS]) + more)
    if len(paths) == 1 and runs:
        summary = _fill_for_one(page, runs[0])
    else:
        boards = {sweep.path: _leaderboard(sweep, options.trust) for sweep in sweeps}
        summary = _fill_for_many(page, runs, boards)
        if len(paths) == 1 and not options.output:
            boards[paths[0]].publish(sweeps[0])
    with destination.open() as file:
        file.write(page.html().encode())
    print(*map(printable, summary.split("\n")), f"\nReport: {output.absolute()}", sep="\n")


def _check_replaceable(output: Path, is_named: bool) -> None:
    if output.is_dir():
        raise UsageError(f"{output} exists, and is not a page. Name a file with --output.")
    if not output.is_file() or not output.stat().st_size or is_report(output):
        return
    if not is_named:
        raise UsageError(f"{output} is not a report of ours, so it stays. Name another file with --output.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--output {output} exists, and is not a page. Name a file that ends in .html.")


def _run_at(path: Path, trust: bool) -> RunFolder:
    if not RunFolder(path).config.exists() and any(path.glob("*/run.json")):
        what = "a sweep whose .jobs/ is gone" if (path / "multirun.yaml").exists() else "not a run"
        raise UsageError(f"{path} is {what}. Name the runs that it holds, as in {path / '*'}.")
    return RunFolder.existing(path, trust)


def _sweep_at(path: Path) -> SweepFolder:
    return import_optional("sweeps.folder", "The report of a sweep").SweepFolder(path)


def _leaderboard(sweep: SweepFolder, trust: bool) -> Leaderboard:
    sweep.owner.check_links(trust)
    sweep.warn_of_unlisted_jobs()
    if not (jobs := sweep.jobs()):
        raise UsageError(f"No job of the sweep in {sweep.path} has started yet.")
    return import_optional("sweeps.leaderboard", "The report of a sweep").Leaderboard(jobs)


def _fill_for_one(page: Page, folder: RunFolder) -> str:
    """Fills the page for a single run, and returns the summary to print."""
    curves = read_curves(folder)
    page.table(facts := facts_of(folder, curves))
    add_charts(page, list_entries([folder], {}), [curves])
    add_details(page, folder, curves)
    return "\n".join(f"{name}: {value}" for name, value in facts)


def _fill_for_many(page: Page, runs: list[RunFolder], sweeps: dict[Path, Leaderboard]) -> str:
    """Fills the page for sweeps or several runs, and returns the summary to print."""
    are_names_distinct = len({path.name for path in sweeps}) == len(sweeps)
    boards = {path.name if are_names_distinct else str(path): board for path, board in sweeps.items()}
    summaries, is_alone = [], len(boards) == 1 and not runs
    for name, board in boards.items():
        page.text("Ranking" if is_alone else f"Ranking of {name}", "h2")
        if table := board.short_table():
            page.table(table[1:], table[0], kind="ranking")
        for caution in board.cautions():
            page.text(caution)
        parts = board.winner(DEFAULT_THREADS), board.verdict()
        page.text("\n\n".join("\n".join(part) for part in parts if part), "pre")
        if problems := board.problems():
            page.text("Jobs without a result", "h3")
            page.text("\n".join(problems), "pre")
        summaries.append(("" if is_alone else f"{name}:\n") + board.summary(DEFAULT_THREADS))
    entries = list_entries(runs, boards)
    add_charts(page, entries, (read_curves(entry.folder) for entry in entries))
    given = {run.path for run in runs}
    lines = [
        f"{entry.name}: {entry.status}"
        + ("" if entry.score is None else f", best {entry.metric} {entry.score:.5g}")
        for entry in entries
        if entry.folder.path in given
    ]
    return "\n\n".join(filter(None, [*summaries, "\n".join(lines)]))
