"""Keeps the scores that `steadytrain evaluate` has added to a run, in evaluated/step_N.json."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.errors import DamagedError
from steadytrain.runs import checksums
from steadytrain.runs.folder import RunFolder, step_name
from steadytrain.runs.storage import read_manifest


class Evaluated(NamedTuple):
    """The added scores of one checkpoint."""

    scores: dict[str, float]  # by tag
    metrics: dict[str, Any]  # by name, as `described` gives them


def described(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each metric's direction, and a checksum in place of its definition, which may hold a secret."""
    return {
        name: {"mode": entry.get("mode"), "definition": checksums.sealed(entry | {"mode": None})["checksum"]}
        for name, entry in metrics.items()
        if entry
    }


def read_evaluated(folder: RunFolder, step: int) -> Evaluated:
    """Returns a step's added scores. There are none if the run has since got other weights there, or other code."""
    if _path(folder, step).exists():
        saved = checksums.read_json(_path(folder, step))
        if _source(folder, step).items() <= saved.items():
            return Evaluated({tag: float(value) for tag, value in saved["scores"].items()}, saved["metrics"])
    return Evaluated({}, {})


def add_evaluated(folder: RunFolder, step: int, new: Evaluated) -> None:
    """Adds scores to those of a step. One that is there already is replaced, and so is a damaged file."""
    old = Evaluated({}, {})
    with suppress(DamagedError):
        old = read_evaluated(folder, step)
    # A metric that is defined anew takes its scores on the other splits with it.
    redefined = {
        name
        for name, entry in new.metrics.items()
        if old.metrics.get(name, entry)["definition"] != entry["definition"]
    }
    scores = {tag: value for tag, value in old.scores.items() if tag.partition("/")[2] not in redefined}
    contents = {"scores": scores | new.scores, "metrics": old.metrics | new.metrics}
    checksums.write_json(_path(folder, step), {**_source(folder, step), **contents})


def _path(folder: RunFolder, step: int) -> Path:
    return folder.evaluated / f"{step_name(step)}.json"


def _source(folder: RunFolder, step: int) -> Mapping[str, Any]:
    """Returns what the scores depend on: the version of the run's code, and the checkpoint unless it is gone."""
    source = {"code": [start.code for start in folder.record().starts[-1:]]}
    checkpoint = folder.checkpoints / step_name(step)
    with suppress(DamagedError):
        return source | {"checkpoint": read_manifest(checkpoint)["checksum"]}
    return source
