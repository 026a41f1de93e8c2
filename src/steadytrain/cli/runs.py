"""`steadytrain runs`, which lists the runs under a folder. As a rule it reads two small files of each, without torch."""

import json
import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from steadytrain.errors import UsageError
from steadytrain.files.io import to_json
from steadytrain.files.limits import CONFIG_BYTES, check_yaml, parse_yaml
from steadytrain.files.tables import aligned, printable
from steadytrain.files.trees import leaves
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.finding import run_folders
from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.record import Best, RunRecord
from steadytrain.runs.settings import EARLIER, changes_of, in_words, spelt

_SHOWN_SETTINGS = 6
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, yaml.YAMLError)


@dataclass
class _Run:
    """One line of the list. The defaults describe a run that cannot be read."""

    path: str
    status: str = "damaged"
    reason: str | None = None
    step: int | None = None
    best: Best | None = None
    started: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    order: tuple[float, ...] = (0.0,)


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("folder", type=Path, nargs="?", default=Path("outputs"), help="default: outputs")
    parser.add_argument("--json", action="store_true", help="a list of objects, for programs")


def main(options: Namespace) -> None:
    """Prints the runs, newest first, with the settings in which they differ."""
    if not options.folder.is_dir():
        raise UsageError(f"{options.folder} is not a folder. Name the one that holds the runs.")
    runs = sorted(map(_read, run_folders(str(options.folder))), key=lambda run: run.order)[::-1]
    _keep_differing_settings(runs)
    if options.json:
        print(to_json([{key: value for key, value in vars(run).items() if key != "order"} for run in runs]))
    else:
        print(_table(runs) if runs else f"There are no runs under {options.folder}.")


def _read(path: str) -> _Run:
    run, folder = _Run(os.path.normpath(path)), RunFolder(path)
    try:
        for name in ("run.json", "config.yaml"):
            if not os.path.isfile(f"{path}/{name}"):  # a pipe would never answer
                raise UsageError(f"{name} is missing.")
        # The lock is tested before the record is read, or a run that ends in between would look killed.
        has_lock = os.path.isfile(f"{path}/.lock")
        is_live = has_lock and folder.lock.is_held()
        record = folder.record()
        if record.status is None:
            raise UsageError("run.json or config.yaml is damaged.")
        run.step, run.best, first = record.step, record.best, record.branch or record.provenance
        run.started = first.time if first else None
        # This orders runs that started in the same second. A resume writes the config again, but not the lock.
        written = os.path.getmtime(f"{path}/.lock" if has_lock else folder.config)
        run.order = datetime.fromisoformat(run.started).timestamp() if run.started else written, written
        run.settings = _settings(checksums.read_text(folder.standing_config, CONFIG_BYTES))
        if not run.settings:
            raise UsageError("config.yaml is empty.")
        if changes := changes_of(record, run.settings):
            run.settings[EARLIER] = in_words(changes)
        run.best = _own_best(folder, record, run.settings, changes[-1].step if changes else 0)
        if branch := record.branch:
            run.settings["branch"] = f"{os.path.relpath(branch.parent)}@{int(branch.step)}"
        run.status = "running" if is_live else "killed" if record.status == "running" else str(record.status)
        run.reason = None if is_live else record.reason
    except (UsageError, OSError) as error:
        run.reason = str(error)
    except _MALFORMED:
        run.reason = "run.json or config.yaml is damaged."
    return run


def _own_best(folder: RunFolder, record: RunRecord, settings: dict[str, Any], changed_at: int) -> Best | None:
    """Returns what `Result.best_so_far` does. Only a best from before a change needs that, and with it torch."""
    best, paused = record.best, record.scores.get(record.step) if record.status == "paused" else None
    if changed_at and not (best and best["step"] > changed_at and paused is None):
        from steadytrain.ranking.results import Result

        return Result(folder, record).best_so_far
    if paused is None or (best and best["value"] == paused):
        return best
    return {"metric": settings["checkpoint.metric"], "value": paused, "step": record.step}


def _settings(text: str) -> dict[str, Any]:
    """Returns a config's values by dotted key. Runs share most top-level blocks, so each block is parsed once."""
    try:
        blocks = [_parsed(block) for block in re.split(r"\n(?=\w)", text)]
    except yaml.YAMLError:  # as with an alias, in a file that was edited
        blocks = [_parsed(text)]
    return {key: value for block in blocks for key, value in block.items()}


@cache
def _parsed(text: str) -> dict[str, Any]:
    check_yaml(text, "config.yaml")
    config = parse_yaml(text) or {}
    plain = json.loads(json.dumps(dict(config), default=str))
    return {key: value for key, value in leaves(plain) if key not in INVOCATION_KEYS}


def _keep_differing_settings(runs: list[_Run]) -> None:
    read = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in read for key in settings)
    differing = [key for key in keys if any(settings.get(key) != read[0].get(key) for settings in read)]
    for run in runs:
        run.settings = {key: run.settings[key] for key in differing if key in run.settings}


def _table(runs: list[_Run]) -> str:
    rows = [("run", "status", "step", "best", "settings that differ")]
    for run, settings in zip(runs, _most_telling(runs), strict=True):
        best = f"{run.best['metric']} {run.best['value']:.5g} at {run.best['step']}" if run.best else ""
        more = [f"and {hidden} more"] if (hidden := len(run.settings) - len(settings)) else []
        last = run.reason if run.status == "damaged" else " ".join(settings + more)
        rows.append((run.path, run.status, "" if run.step is None else str(run.step), best, last or ""))
    return aligned([printable(cell) for cell in row] for row in rows)


def _most_telling(runs: list[_Run]) -> Iterator[list[str]]:
    """Yields for each run the settings that the fewest others share, in the config's order."""
    texts = [{key: spelt(value) for key, value in run.settings.items()} for run in runs]
    counts = Counter(pair for settings in texts for pair in settings.items())
    values_of = Counter(key for key, _ in counts)

    def rank(pair: tuple[str, str]) -> tuple[bool, int, bool]:
        is_kind = pair[0] in ("branch", EARLIER) or pair[0].endswith("._target_")
        only_comes_with_a_kind = values_of[pair[0]] == 1 and not is_kind
        return only_comes_with_a_kind, counts[pair], not is_kind

    for settings in texts:
        chosen = dict(sorted(settings.items(), key=rank)[:_SHOWN_SETTINGS])
        yield [
            f"({value})" if key == EARLIER else f"{key}={value}"
            for key, value in settings.items()
            if key in chosen
        ]
