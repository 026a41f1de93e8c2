"""`steadytrain verify`."""

import logging
import tempfile
from argparse import Namespace
from pathlib import Path

from steadytrain.app.causes import changes_since, report_of
from steadytrain.app.history import History
from steadytrain.app.rerunning import Order, latest_start, rerun
from steadytrain.app.saved_code import check_usable
from steadytrain.app.script import load_script
from steadytrain.app.trust import check_trusted
from steadytrain.errors import FOUND_FAULT, UsageError
from steadytrain.processes import Processes, under_torchrun
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode
from steadytrain.tools.live_copy import copy_live_run

log = logging.getLogger(__name__)


def main(options: Namespace) -> int:
    if under_torchrun():
        raise UsageError("Start verify without torchrun. It starts as many processes as the run had.")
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
    """A copy is nobody's own, so it is judged here by what is known of the original."""
    for stretch in history.stretches:
        check_trusted(stretch.config, original.config, original.path, options.trust, "--trust")
        if options.saved_code:
            check_usable(KeptCode.read(original, stretch.start.get("code")), options.trust, "--trust")


def _verify(folder: RunFolder, scratch: Path, options: Namespace, trust: bool) -> int:
    history = History(folder)
    if not (end := history.last_step) and not history.has_ended:
        raise UsageError(f"{options.run} has logged and saved no step, so there is nothing to compare.")
    start = latest_start(folder, end - options.steps) if options.steps else 0
    log.info("Rerunning from step %d to %d.", start, end)
    data_path = options.data_path and str(Path(options.data_path).expanduser().absolute())
    given = {"trainer.threads": options.threads, "trainer.device": options.device, "data.path": data_path}
    settings = {key: value for key, value in given.items() if value}
    order = Order(str(folder.path), str(scratch), start, end, [], trust, options.saved_code, settings)
    result = rerun(order, load_script("train").train, Processes())
    if result.difference:
        print(report_of(result, history, order, "--saved-code"))
        return FOUND_FAULT
    compared = (
        f"in {result.values:,} logged values "
        f"and the weights of {result.checkpoints} checkpoint{'s' * (result.checkpoints != 1)}"
    )
    if operations := folder.record().get("nondeterministic"):
        print(
            f"This rerun of steps {start + 1} to {end} shows no difference {compared}. Another may, "
            f"since torch has no deterministic form of {', '.join(operations)}."
        )
    else:
        print(f"Verified: steps {start + 1} to {end} give the same bits, {compared}.")
    if changes := list(changes_since(result, history, order)):
        print("That is in spite of:", *changes, sep="\n  ")
    return 0
