"""Keeps the rows or images that a classifier has got most wrong, so that the report can show them without the data."""

import logging
from typing import Any

from steadytrain.boundary.media import as_logged, to_plain
from steadytrain.contracts import Image
from steadytrain.engine import Trainer
from steadytrain.errors import describe_error
from steadytrain.files.tables import cells_of
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.loggers.media import read_records
from steadytrain.ranking.results import Result
from steadytrain.runs import RunFolder, checksums

log = logging.getLogger(__name__)

_TAGS = ("val/mistakes", "val/mistakes_step")
_LONGEST_TEXT = 500


def keep_mistakes(trainer: Trainer, folder: RunFolder) -> None:
    """Writes mistakes.json, with the samples that the best validation has named. A failure is only a warning."""
    try:
        if samples := _named_samples(folder):
            with generators_preserved(), trainer.attributes.preserved(("data",)):
                shown = zip(samples, trainer.data.show("valid", samples), strict=False)
                kept = {str(sample): _plain(fields) for sample, fields in shown}
            checksums.write_json(folder.mistakes, {"samples": kept})
    except Exception as error:
        log.warning("The report will give the worst mistakes by number alone: %s", describe_error(error))


def _named_samples(folder: RunFolder) -> list[int]:
    step = Result(folder, folder.record()).scored_step
    there = (record["values"] for record in read_records(folder.media) if record["step"] == step)
    tables = (
        cells_of(values[tag]["text"]) for values in there for tag in _TAGS if "text" in values.get(tag, ())
    )
    return sorted({int(row[0]) for header, *rows in tables if header[0] == "sample" for row in rows})


def _plain(fields: dict[str, Any]) -> list[Any]:
    """Returns pairs of a name and a text or a PNG. A list keeps their order in JSON."""
    pictures = to_plain(
        {name: as_logged(value, name) for name, value in fields.items() if isinstance(value, Image)}
    )
    return [
        [name, pictures.get(name) or {"text": str(value)[:_LONGEST_TEXT]}] for name, value in fields.items()
    ]
