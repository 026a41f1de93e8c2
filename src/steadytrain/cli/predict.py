"""`steadytrain predict`, which applies a run's model to an unlabelled table or folder of images."""

import io
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch

from steadytrain.cli.answers import Answers
from steadytrain.cli.destination import Destination
from steadytrain.cli.options import add_checkpoint, add_device, add_run
from steadytrain.data.locating import existing
from steadytrain.data.predicting import Predictable
from steadytrain.errors import UsageError
from steadytrain.files.tables import write_rows
from steadytrain.launch.saved_run import SavedRun, checkpoint_at
from steadytrain.runs import RunFolder
from steadytrain.tensors import to_device

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".parquet", ".tsv", ".xlsx", ".json", ".jsonl", ".gz")
_READING_FLAGS = ("encoding", "sheet", "columns", "decimal", "date_format", "missing", "allow_empty")


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser)
    add_checkpoint(parser)
    add_device(parser)
    parser.add_argument("input", type=Path, help="a table, or a folder of images")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--encoding", help="of the table; default: the run's data.encoding")
    parser.add_argument("--decimal", choices=("point", "comma"), help="where the table's cells leave it open")
    parser.add_argument("--date-format", metavar="FORMAT", help="as for strptime; default: as the cells show")
    parser.add_argument(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a further spelling of a missing value; repeat it for more",
    )
    parser.add_argument("--sheet", help="of a workbook; default: the only one that has the model's columns")
    parser.add_argument(
        "--columns", action="append", metavar="NAME", help="once for each column of a file without a header"
    )
    parser.add_argument("--allow-empty", action="store_true", help="predict though a column has no values")


def main(options: Namespace) -> None:
    """Writes a CSV row for each input: its own cells, the prediction, and any probabilities."""
    source = existing(str(options.input), "", "The input")
    folder = RunFolder.existing(options.run, options.trust)
    output = options.output and Destination(options.output, [folder], [source])
    if options.output and options.output.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"predict writes CSV, so --output cannot end in {options.output.suffix}.")
    run = SavedRun(options.run, options.device, options.threads, options.trust, checkpoint=options.checkpoint)
    if not isinstance(run.data, Predictable):
        raise UsageError(
            "predict needs a run on data=table or data=image_folder. For text, use generate; otherwise steadytrain.load."
        )
    if output and run.data.would_read(options.output):
        raise UsageError(
            f"{options.output} would be taken for data, since it is in the run's data.path. "
            "Nothing was written. Choose another folder."
        )
    run.load(checkpoint := checkpoint_at(run.folder, options.checkpoint, options.trust), options.weights)
    answers, count = Answers(run), 0
    added = _added_columns(answers)
    flags = {name: value for name in _READING_FLAGS if (value := getattr(options, name))}
    with _opened(output) as file:
        for inputs, cells in run.data.unlabelled(source, flags):
            if not count:
                write_rows(file, [[*(_renamed(name, added) for name in cells), *added]])
            rows = list(zip(*cells.values(), _added_cells(run, answers, inputs), strict=True))
            write_rows(file, ([*repeated, *answer] for *repeated, answer in rows))
            count += len(rows)
    log.info("Predicted %s rows with the weights of step %d.", f"{count:,}", checkpoint.step)


@contextmanager
def _opened(output: Destination | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
    else:
        with output.open() as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            yield text


def _added_columns(answers: Answers) -> list[str]:
    predictions = [f"prediction_{name}" for name in answers.names if answers.kind != "classes"] or [
        "prediction"
    ]
    return predictions + [
        f"probability_{name}" for name in answers.names if answers.kind in ("classes", "labels")
    ]


@torch.no_grad()
def _added_cells(run: SavedRun, answers: Answers, inputs: Any) -> Iterator[list[Any]]:
    """Yields the cells under `_added_columns` for each row of a batch."""
    inputs = to_device(inputs, next(run.model.parameters()).device)
    with run.rounding(), run.autocast():
        rows = (answers(**inputs) if isinstance(inputs, dict) else answers(inputs)).tolist()
    for row in rows:
        if answers.kind == "classes":
            yield [answers.names[row.index(max(row))], *(f"{probability:.6g}" for probability in row)]
        elif answers.kind == "labels":
            yield [
                *(int(probability > 0.5) for probability in row),
                *(f"{probability:.6g}" for probability in row),
            ]
        else:
            yield [f"{value:.8g}" for value in row]


def _renamed(name: str, taken: Sequence[str]) -> str:
    """Returns an input column's name, with a suffix if an added column has the same one."""
    return f"{name}_in_input" if name in taken else name
