"""`steadytrain diff` shows how two runs differ. Unless asked to locate that, it builds nothing and runs no code."""

import difflib
import math
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from steadytrain.cli.options import add_trust
from steadytrain.config.saved import describe, differences
from steadytrain.errors import UsageError
from steadytrain.files.io import to_json
from steadytrain.files.tables import printable
from steadytrain.reproduce.comparing import Difference, differing_by_value, first_difference
from steadytrain.reproduce.diagnosis import told, version_changes
from steadytrain.reproduce.history import History
from steadytrain.reproduce.locate.parting import Answer
from steadytrain.reproduce.locate.runs import as_logged, locate_between
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode
from steadytrain.runs.folder import step_folders, step_name
from steadytrain.runs.storage import read_state
from steadytrain.tensors import differing_tensors

_MACHINE = ("device", "instructions", "threads", "processes")


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("run", type=Path, help="one run's folder")
    parser.add_argument("other", type=Path, help="the other run's folder")
    parser.add_argument(
        "--locate",
        action="store_true",
        help="rerun both with their kept code, and say where in a step they part",
    )
    parser.add_argument("--json", action="store_true", help="locate, and print that alone, as one object")
    add_trust(parser)


def main(options: Namespace) -> None:
    """Prints the differences in config, code, packages, machine, data, metrics and weights."""
    run_a, run_b = (History(RunFolder.existing(path, options.trust)) for path in (options.run, options.other))
    for history in run_a, run_b:
        history.folder.warn_of_losses()
    lines = [_introduction("A", run_a), _introduction("B", run_b)]
    sections = {
        "Config": _config,
        "Code": _code,
        "Packages": _packages,
        "Machine": _machine,
        "Data": _data,
        "Metrics": _metrics,
        "Weights": _weights,
    }
    for title, section in sections.items():
        try:
            found = list(section(run_a, run_b))
        except UsageError as error:
            found = [str(error)]
        lines += [f"{title}:", *(f"  {line}" for line in found)] if found else [f"{title}: the same"]
    if not options.json:
        print("\n".join(map(printable, lines)), flush=True)
    if options.locate or options.json:
        answer = _locate(run_a, run_b, options.trust)
        print(
            to_json(answer.finding.as_json() if answer.finding else {})
            if options.json
            else f"\n{answer.text}"
        )


def _locate(run_a: History, run_b: History, trust: bool) -> Answer:
    difference, _ = first_difference(run_a.folder, run_b.folder)
    same_at, step = 0, difference.step if difference else math.inf
    for saved in _saved_by_both(run_a, run_b):
        if saved >= step or differing_by_value(_weights_at(run_a, saved), _weights_at(run_b, saved)):
            step = min(step, saved)
            break
        same_at = saved
    if step == math.inf:
        return Answer("There is nothing to locate: they agree wherever both have logged or saved.")
    with tempfile.TemporaryDirectory(prefix="diff-") as scratch:
        found = locate_between((run_a, run_b), int(step), same_at, Path(scratch), trust)
    if found.finding:
        return Answer(str(found), found.finding)
    text = f"Up to step {step}, they train and validate alike on this machine, with the data as it is today."
    return Answer(text, as_logged(difference or Difference(int(step), [])))


def _saved_by_both(run_a: History, run_b: History) -> list[int]:
    """Returns the steps of which both runs have a checkpoint, in order."""
    return sorted(
        step_folders(run_a.folder.checkpoints).keys() & step_folders(run_b.folder.checkpoints).keys()
    )


def _weights_at(run: History, step: int) -> dict[str, Any]:
    return read_state(run.folder.checkpoints / step_name(step))["shared"]["model"]


def _introduction(letter: str, history: History) -> str:
    branch = history.record.branch
    origin = f", a branch of {branch.parent} at step {branch.step}" if branch else ""
    return f"{letter}: {history.folder.path}, to step {history.last_step}{origin}"


def _config(run_a: History, run_b: History) -> Iterator[str]:
    """Yields the differences in the final configs, and then each change in mid-run that only one run made."""
    ours, theirs = _changes_of(run_a), _changes_of(run_b)
    in_the_end = differences(run_a.stretches[-1].config, run_b.stretches[-1].config)
    for key, change in in_the_end.items():
        if not any(text == describe({key: change}) for step, text in theirs if (step, text) not in ours):
            yield describe({key: change})
    for letter, own, others in ("A", ours, theirs), ("B", theirs, ours):
        for step, text in own:
            if (step, text) not in others:
                yield f"{letter} changed after step {step}: {text}"


def _changes_of(run: History) -> list[tuple[int, str]]:
    return [
        (start.step, describe({key: change}))
        for start in run.starts[1:]
        for key, change in start.changes.items()
    ]


def _code(run_a: History, run_b: History) -> Iterator[str]:
    """Yields a diff of the runs' latest code. A file that only one run has imported is named, and not shown."""
    ours, theirs = KeptCode.latest(run_a.folder), KeptCode.latest(run_b.folder)
    for name in sorted(ours.files.keys() | theirs.files.keys()):
        if name not in ours.files or name not in theirs.files:
            yield f"{name}: only in {'A' if name in ours.files else 'B'}"
        elif ours.files[name].sha256 != theirs.files[name].sha256:
            before, after = ours.content(name), theirs.content(name)
            if before is None or after is None:
                lacking = (ours if before is None else theirs).path / name
                yield f"{name}: differs, and {lacking} is left out or damaged"
            else:
                old, new = (content.decode(errors="replace").splitlines() for content in (before, after))
                yield from difflib.unified_diff(old, new, f"A/{name}", f"B/{name}", n=2, lineterm="")
    for letter, run, others in ("A", run_a, run_b.starts), ("B", run_b, run_a.starts):
        for start in run.starts:
            if start.code_changes and start not in others:
                yield f"{letter} changed after step {start.step}: {', '.join(start.code_changes)}"


def _packages(run_a: History, run_b: History) -> list[str]:
    ours, theirs = (run.starts[-1].versions for run in (run_a, run_b))
    if all(run.starts[-1].code is not None for run in (run_a, run_b)):
        ours = KeptCode.latest(run_a.folder).packages | ours
        theirs = KeptCode.latest(run_b.folder).packages | theirs
    return version_changes(ours, theirs)


def _machine(run_a: History, run_b: History) -> Iterator[str]:
    for key in _MACHINE:
        ours, theirs = _course_of(key, run_a), _course_of(key, run_b)
        if ours and theirs and ours != theirs:
            yield f"{key}: {ours} -> {theirs}"


def _course_of(key: str, run: History) -> str:
    """Returns how a field of the run's starts has changed, as in `2, then 1 after step 35`."""
    known = [stretch for stretch in run.stretches if getattr(stretch.start, key) is not None]
    turns = [next(group) for _, group in groupby(known, lambda stretch: getattr(stretch.start, key))]
    return ", then ".join(
        f"{getattr(turn.start, key)}" + (f" after step {turn.step}" if turn is not turns[0] else "")
        for turn in turns
    )


def _data(run_a: History, run_b: History) -> Iterator[str]:
    ours, theirs = (run.record.data_checksums or {} for run in (run_a, run_b))
    for name in sorted({*ours, *theirs}):
        if ours.get(name) != theirs.get(name):
            yield f"{name}: {ours.get(name)!s:.20} -> {theirs.get(name)!s:.20}"
    if ours == theirs and (not ours or any(str(value).endswith(" samples") for value in ours.values())):
        yield "the same as far as is recorded, which for a dataset without a checksum is only its length"


def _metrics(run_a: History, run_b: History) -> list[str]:
    difference, last = first_difference(run_a.folder, run_b.folder)
    if difference:
        return [f"They first differ at step {difference.step}:", *told(difference)]
    return ["They have logged no step in common." if last is None else f"the same, up to step {last}"]


def _weights(run_a: History, run_b: History) -> list[str]:
    if not (shared := _saved_by_both(run_a, run_b)):
        return ["They have kept no checkpoint of the same step."]
    first, second = _weights_at(run_a, shared[-1]), _weights_at(run_b, shared[-1])
    names = {*differing_tensors(first, second), *(second.keys() - first.keys())}
    verdict = f"{len(names)} of {len(first | second)} tensors differ" if names else "the same"
    return [f"{verdict} at step {shared[-1]}"]
