"""`steadytrain predict`."""

import io
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import torch
from torch import Tensor

from steadytrain.app.weights import choose_checkpoint
from steadytrain.boundary.outputs import logits_of
from steadytrain.data.locating import existing
from steadytrain.data.predicting import Predictable
from steadytrain.errors import UsageError
from steadytrain.runs import RunFolder
from steadytrain.spreadsheets import write_rows
from steadytrain.tasks import Regression
from steadytrain.tensors import to_device
from steadytrain.tools.destination import Destination
from steadytrain.tools.saved_run import SavedRun

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".parquet", ".tsv", ".xlsx", ".json", ".jsonl", ".gz")


def main(options: Namespace) -> None:
    source = existing(str(options.input), "", "The input")
    folder = RunFolder.existing(options.run, options.trust)
    output = options.output and Destination(options.output, [folder], [source])
    if options.output and options.output.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"predict writes CSV, so --output cannot end in {options.output.suffix}.")
    run = SavedRun(options.run, options.device, options.threads, options.trust)
    classes, count = run.data.facts().get("class_names"), 0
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
    added = ["prediction", *(f"probability_{name}" for name in classes or ())]
    with _opened(output) as file:
        for inputs, cells in run.data.unlabelled(source, options.encoding, options.decimal):
            if not count:
                write_rows(file, [[*(_renamed(name, added) for name in cells), *added]])
            answers = _answers(run, _outputs(run, inputs), classes)
            rows = zip(*cells.values(), answers, strict=True)
            write_rows(file, ([*repeated, *answer] for *repeated, answer in rows))
            count += len(answers)
    log.info("Predicted %s rows with the weights of step %d.", f"{count:,}", checkpoint.step)


@contextmanager
def _opened(output: Destination | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
    else:
        with output.open() as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            yield text


@torch.no_grad()
def _outputs(run: SavedRun, inputs: Any) -> Tensor:
    inputs = to_device(inputs, next(run.model.parameters()).device)
    with run.rounding(), run.autocast():
        return logits_of(run.model(**inputs) if isinstance(inputs, dict) else run.model(inputs))


def _answers(run: SavedRun, outputs: Any, classes: Sequence[str] | None) -> list[list[Any]]:
    """For each row, the prediction and then the probabilities."""
    width = len(classes) if classes else 1
    if not isinstance(outputs, Tensor) or outputs.numel() != width * len(outputs):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise UsageError(
            f"predict needs {width} numbers from the model for each row, and it returns {found}."
        )
    outputs = outputs.reshape(-1, width).float().cpu()
    if not classes:
        values = run.task.in_own_units(outputs) if isinstance(run.task, Regression) else outputs
        return [[f"{value:.8g}"] for (value,) in values.tolist()]
    rows = zip(outputs.argmax(1).tolist(), outputs.softmax(1).tolist(), strict=True)
    return [
        [classes[likeliest], *(f"{one:.6g}" for one in probabilities)] for likeliest, probabilities in rows
    ]


def _renamed(name: str, taken: Sequence[str]) -> str:
    return f"{name}_in_input" if name in taken else name
