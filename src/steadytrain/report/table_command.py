"""`steadytrain table`, which prints a row of scores for each setting."""

import logging
from argparse import ArgumentParser, Namespace

from steadytrain.cli.gathering import gather
from steadytrain.cli.options import add_runs
from steadytrain.errors import UsageError
from steadytrain.files.tables import printable
from steadytrain.report.comparison import Comparison
from steadytrain.report.formats import as_csv, as_latex, as_markdown, as_text
from steadytrain.report.score_table import ScoreTable, check_tags, held_out_tags, usual_tags

log = logging.getLogger(__name__)

_FOR_PEOPLE = {"text": as_text, "markdown": as_markdown, "latex": as_latex}


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_runs(parser)
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="TAG",
        help="a column, such as test/accuracy; repeat it for more. Default: the ranking metric and your own",
    )
    parser.add_argument(
        "--baseline",
        action="append",
        metavar="KEY=VALUE",
        help="the setting from which differences are taken; repeat it if one key does not single it out",
    )
    parser.add_argument("--format", type=str.lower, choices=(*_FOR_PEOPLE, "csv"), default="text")


def main(options: Namespace) -> None:
    """Prints the table. Where its format would hide the cautions, they are logged too."""
    comparison = Comparison(gather(options.runs, options.trust))
    if not any(row.repeats for board in comparison.boards for row in board.best_first):
        raise UsageError("\n".join(["No run has a score yet.", *ScoreTable(comparison, []).cautions()]))
    check_tags(options.metric, comparison.results)
    tags = options.metric or [
        *usual_tags(comparison),
        *(held_out_tags(comparison) if options.format == "csv" else ()),
    ]
    table = ScoreTable(comparison, tags)
    if options.baseline:
        table.compare_with(options.baseline)
    if options.format in ("csv", "latex"):
        for caution in table.cautions():
            log.info("%s", printable(caution))
    print(
        as_csv(table.for_programs())
        if options.format == "csv"
        else _FOR_PEOPLE[options.format](table.for_people()),
        end="",
    )
