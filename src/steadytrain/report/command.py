"""`steadytrain report` writes one HTML page for any runs and sweeps: what came of them, and their charts."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from steadytrain.cli.destination import Destination
from steadytrain.cli.gathering import gather
from steadytrain.cli.options import add_runs
from steadytrain.errors import UsageError, import_optional
from steadytrain.files.tables import printable
from steadytrain.hardware.devices import DEFAULT_THREADS
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.ranking.results import Result
from steadytrain.report.advice import about_board, about_run
from steadytrain.report.charts import add_charts_of_many, add_charts_of_one
from steadytrain.report.comparison import Comparison
from steadytrain.report.curves import curves_of
from steadytrain.report.details import add_details, facts_of
from steadytrain.report.diagnosis import incidents_of
from steadytrain.report.page import Page, is_report
from steadytrain.report.score_table import ScoreTable, usual_tags
from steadytrain.runs import RunFolder

_TITLED_FOLDERS = 3


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_runs(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html, in the folder if only one is given"
    )


def main(options: Namespace) -> None:
    """Writes the page, and prints a summary. For a single sweep without --output, it also renews the leaderboard."""
    paths = list(dict.fromkeys(Path(os.path.abspath(RunFolder(path).path)) for path in options.runs))
    output = options.output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    gathered = gather(paths, options.trust)
    destination = Destination(output, [run.folder for run in gathered.runs])
    _check_replaceable(output, is_named=options.output is not None)
    more = f" and {len(paths) - _TITLED_FOLDERS} more" if paths[_TITLED_FOLDERS:] else ""
    page = Page(", ".join(path.name for path in paths[:_TITLED_FOLDERS]) + more)
    if len(gathered.runs) == 1 and not gathered.sweeps:
        summary = _fill_for_one(page, gathered.runs[0])
    else:
        summary = _fill_for_many(page, comparison := Comparison(gathered), paths)
        if comparison.is_one_sweep and not options.output:
            import_optional("sweeps.publishing", "A leaderboard").publish(
                Leaderboard(comparison.results), *gathered.sweeps
            )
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


def _fill_for_one(page: Page, result: Result) -> str:
    """Fills the page for a single run, and returns the summary to print."""
    result.folder.warn_of_losses()
    curves = curves_of(result)
    incidents = incidents_of(result, curves)
    page.answer(answer := about_run(result, curves, incidents))
    page.facts(facts := facts_of(result, curves, incidents))
    add_charts_of_one(page, result, curves, incidents)
    add_details(page, result, curves, incidents)
    return f"{answer}\n\n" + "\n".join(f"{name}: {value}" for name, value in facts)


def _fill_for_many(page: Page, comparison: Comparison, folders: Sequence[Path]) -> str:
    """Fills the page for sweeps or several runs, and returns the summary to print."""
    summaries = []
    for board in comparison.boards:
        if title := comparison.title_of(board):
            page.text(title, "h2")
        page.answer(about_board(board, comparison, folders))
        summaries.append((f"{title}:\n" if title else "") + board.summary(DEFAULT_THREADS))
    table = ScoreTable(comparison, usual_tags(comparison), best_first=True)
    table.compare_with_winners()
    page.text("Ranking", "h2")
    page.table(table.for_people(), "ranking", table.for_programs())
    if problems := [problem for board in comparison.boards for problem in board.problems()]:
        page.details("Why some runs have no result", "\n".join(problems))
    add_charts_of_many(page, comparison)
    return "\n\n".join([*summaries, *comparison.notes])
