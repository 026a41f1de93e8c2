"""`steadytrain verify` reruns a run, compares its logs and weights bit for bit, and locates any difference."""

import logging
import math
import os
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from steadytrain.cli.options import add_data_path, add_device, add_trust, at_least_one
from steadytrain.config.trust import check_trusted
from steadytrain.errors import FOUND_FAULT, UsageError
from steadytrain.files.io import is_same_file, to_json, writing
from steadytrain.hardware.processes import Processes, under_torchrun
from steadytrain.launch.keeping_code import name_changes
from steadytrain.launch.script import load_script
from steadytrain.loggers.json_lines import metrics_file
from steadytrain.loggers.media import media_file
from steadytrain.reproduce.diagnosis import changes_since, report_of
from steadytrain.reproduce.history import History
from steadytrain.reproduce.locate.parting import Answer
from steadytrain.reproduce.locate.runs import OF_THE_MACHINE, as_logged, locate_edit
from steadytrain.reproduce.pin import verify_pin
from steadytrain.reproduce.rerun import Order, Result, latest_start, rerun
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode, check_usable
from steadytrain.runs.folder import step_folders

log = logging.getLogger(__name__)

_ATTEMPTS = 20  # at copying a run that is training


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "run", type=Path, metavar="RUN_OR_PIN", help="a run's folder, or a file that `pin` has written"
    )
    parser.add_argument(
        "--json", action="store_true", help="print a difference as one object, and the rest as a log"
    )
    parser.add_argument(
        "--allow-rounding", action="store_true", help="exit with 0 if there is nothing but rounding"
    )
    add_trust(parser)
    add_device(parser, default=None)
    add_data_path(parser)
    # Not the option of `add_run`: a run may have kept several versions, and each reruns its own steps.
    parser.add_argument("--saved-code", action="store_true", help="use the code that the run has kept")
    parser.add_argument(
        "--steps", type=at_least_one, metavar="N", help="only the last N, from the checkpoint before them"
    )


def main(options: Namespace) -> int:
    """Verifies a run or a pin, prints the answer, and returns the exit code."""
    if under_torchrun():
        raise UsageError("Start verify without torchrun. It starts as many processes as the run had.")
    # Standard output is for the answer, whatever the user's code prints.
    with redirect_stdout(sys.stderr):
        answer = (
            verify_pin(options)
            if options.run.is_file() or options.run.suffix == ".json"
            else _verify_run(options)
        )
    print(answer.text, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(to_json(answer.finding.as_json() if answer.finding else {}))
    may_pass = answer.is_only_rounding and (answer.expects_rounding or options.allow_rounding)
    return FOUND_FAULT if answer.finding and not may_pass else 0


def _verify_run(options: Namespace) -> Answer:
    """Verifies the run, or a copy if it is still training."""
    folder = RunFolder.existing(options.run, options.trust)
    folder.warn_of_losses()
    with tempfile.TemporaryDirectory(prefix="verify-") as scratch:
        if not folder.lock.is_held():
            return _verify(folder, Path(scratch), options, options.trust)
        log.info("The run is training, so this verifies a copy of it, up to its latest checkpoint.")
        folder.checked_data()
        copy = copy_live_run(folder, Path(scratch, folder.path.name))
        _check_trust(History(copy), folder, options)
        return _verify(copy, Path(scratch, ".rerun"), options, trust=True)


def _check_trust(history: History, original: RunFolder, options: Namespace) -> None:
    """Checks a copy's configs and code against what is known of the original, since no copy is the user's own."""
    for stretch in history.stretches:
        check_trusted(stretch.config, original.config, original.path, options.trust, "--trust")
    if options.saved_code:
        _check_kept_code(history, options)


def _check_kept_code(history: History, options: Namespace) -> None:
    for stretch in history.stretches:
        check_usable(KeptCode.read(RunFolder(options.run), stretch.start.code), options.trust, "--trust")


def _verify(folder: RunFolder, scratch: Path, options: Namespace, trust: bool) -> Answer:
    history = History(folder)
    if not (end := history.last_step) and not history.has_ended:
        raise UsageError(f"{options.run} has logged and saved no step, so there is nothing to compare.")
    start = latest_start(folder, end - options.steps) if options.steps else 0
    log.info("Rerunning from step %d to %d.", start, end)
    data_path = options.data_path and str(Path(options.data_path).expanduser().absolute())
    given = {"trainer.threads": options.threads, "trainer.device": options.device, "data.path": data_path}
    settings = {key: value for key, value in given.items() if value}
    order = Order(str(folder.path), str(scratch), start, end, [], trust, options.saved_code, settings)
    try:
        result = rerun(order, load_script().build, Processes())
    except Exception:
        if not options.saved_code:
            name_changes(folder, "The rerun has failed. To rerun the code that was kept, add --saved-code.")
        raise
    if result.difference:
        return _explain(result, history, order, options)
    # A diverged run's record ends in NaN, which any edit may match, and it has no checkpoint of its last steps.
    if result.changed_code and history.record.status == "diverged":
        _check_kept_code(history, options)
        if (found := locate_edit(history, order, result, end + 1)).finding:
            return found.as_answer(end)
    compared = (
        f"in {result.values:,} logged values "
        f"and the weights of {result.checkpoints} checkpoint{'s' * (result.checkpoints != 1)}"
    )
    lines = [f"Verified: steps {start + 1} to {end} give the same bits, {compared}."]
    if operations := folder.record().nondeterministic:
        lines = [
            f"This rerun of steps {start + 1} to {end} shows no difference {compared}. Another may, "
            f"since torch has no deterministic form of {', '.join(operations)}."
        ]
    if changes := list(changes_since(result, history, order)):
        lines += ["That is in spite of:", *(f"  {change}" for change in changes)]
    if result.is_renamed:
        lines.append(
            "The weights have other names or shapes now, so only --saved-code can load the run's checkpoints."
        )
    return Answer("\n".join(lines))


def _explain(result: Result, history: History, order: Order, options: Namespace) -> Answer:
    """Says what the rerun has shown, and where the kept code and today's part, if they can be what differs."""
    assert result.difference
    told, logged = report_of(result, history, order, "--saved-code"), as_logged(result.difference)
    if result.changed_data and logged.stage != "validation":
        logged = logged._replace(stage="batch", kind="change")
    if not (result.changed_code or order.settings.keys() & OF_THE_MACHINE):
        return Answer(told, logged)
    try:
        _check_kept_code(history, options)
        found = locate_edit(history, order, result, result.difference.step)
    except UsageError as error:
        return Answer(f"{told}\nIt cannot be located. {error}", logged)
    if not found.finding:
        same = (
            f"Up to step {logged.step}, the kept code and today's train and validate alike on this machine."
        )
        return Answer(f"{told}\n{same}", logged)
    return found.as_answer(order.end, f"{told}\n\n")


def copy_live_run(run: RunFolder, place: Path) -> RunFolder:
    """Copies the run as it was at its latest checkpoint. What the run only adds to is linked, not copied."""
    for _ in range(_ATTEMPTS):
        shutil.rmtree(place, ignore_errors=True)
        with writing(place):
            place.mkdir()
            if _try_copy(run, copy := RunFolder(place)):
                return copy
    raise UsageError(f"{run.path} changes faster than it can be copied. Pause the run, or wait for its end.")


def _try_copy(run: RunFolder, copy: RunFolder) -> bool:
    """Copies the run once. Returns False if it has rolled back meanwhile, or taken its latest checkpoint away."""
    with ExitStack() as files:
        metrics = files.enter_context(run.metrics.open("rb")) if run.metrics.exists() else None
        for source in run.data, run.frozen, run.code, run.configs, run.watch:
            (copy.path / source.name).symlink_to(source)
        for source in run.config, run.config_in_force, run.rescored, run.run_json:
            if source.exists():
                shutil.copyfile(source, copy.path / source.name)
        saved = step_folders(run.checkpoints)
        copied = [
            step for step, path in reversed(saved.items()) if _copy_state(path, copy.checkpoints / path.name)
        ]
        latest = max(saved, default=math.inf)
        if saved and latest not in copied:
            return False
        # Media first: a step's media are written after its numbers, and must not be there without them.
        for lines in media_file(run.media), metrics_file(run.metrics):
            lines.copy_to(copy.path / lines.path.name, lambda line: line["step"] <= latest)
        return metrics is None or is_same_file(metrics.fileno(), run.metrics)  # a rollback writes it anew


def _copy_state(source: Path, target: Path) -> bool:
    """Copies a checkpoint. Returns False if it was pruned or replaced before all its files were open."""
    with ExitStack() as stack:
        try:
            folder = os.open(source, os.O_RDONLY)
            stack.callback(os.close, folder)
            # An open file stays readable, even if the run then deletes it.
            files = {
                path: stack.enter_context(path.open("rb")) for path in source.rglob("*") if path.is_file()
            }
        except FileNotFoundError:
            return False
        if not is_same_file(folder, source):
            return False
        for path, file in files.items():
            (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as written:
                shutil.copyfileobj(file, written)
    return True
