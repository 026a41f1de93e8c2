"""`steadytrain predict`."""

import io
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import torch

from steadytrain.app.weights import choose_checkpoint
from steadytrain.data.locating import existing
from steadytrain.data.predicting import Predictable
from steadytrain.errors import UsageError
from steadytrain.runs import RunFolder
from steadytrain.spreadsheets import write_rows
from steadytrain.tensors import to_device
from steadytrain.tools.answers import Answers
from steadytrain.tools.destination import Destination
from steadytrain.tools.saved_run import SavedRun

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".parquet", ".tsv", ".xlsx", ".json", ".jsonl", ".gz")
_READING_FLAGS = ("encoding", "sheet", "columns", "decimal", "date_format", "missing", "allow_empty")


def main(options: Namespace) -> None:
    source = existing(str(options.input), "", "The input")
    folder = RunFolder.existing(options.run, options.trust)
    output = options.output and Destination(options.output, [folder], [source])
    if options.output and options.output.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"predict writes CSV, so --output cannot end in {options.output.suffix}.")
    run = SavedRun(options.run, options.device, options.threads, options.trust)
    if not isinstance(run.data, Predictable):
        raise UsageError(
            "predict needs a run on data=table or data=image_folder. For text, use generate; otherwise steadytrain.load."
        )
    if output and run.data.would_read(options.output):
        raise UsageError(
            f"{options.output} would be taken for data, since it is in the run's data.path. "
            "Nothing was written. Choose another folder."
        )
    run.load(checkpoint := choose_checkpoint(run.folder, options.checkpoint), options.weights)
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
    return f"{name}_in_input" if name in taken else name
