"""`steadytrain verify`."""

import logging
import tempfile
from argparse import Namespace
from pathlib import Path

from steadytrain.app.causes import changes_since, report_of
from steadytrain.app.history import History
from steadytrain.app.rerunning import Order, latest_start, rerun
from steadytrain.app.script import load_script
from steadytrain.errors import FOUND_FAULT, UsageError
from steadytrain.processes import Processes, under_torchrun
from steadytrain.runs import RunFolder

log = logging.getLogger(__name__)


def main(options: Namespace) -> int:
    if under_torchrun():
        raise UsageError("Start verify without torchrun. It starts as many processes as the run had.")
    history = History(folder := RunFolder.existing(options.run, options.trust))
    if not (end := history.last_step) and not history.has_ended:
        raise UsageError(f"{folder.path} has logged and saved no step, so there is nothing to compare.")
    start = latest_start(folder, end - options.steps) if options.steps else 0
    log.info("Rerunning from step %d to %d.", start, end)
    data_path = options.data_path and str(Path(options.data_path).expanduser().absolute())
    given = {"trainer.threads": options.threads, "trainer.device": options.device, "data.path": data_path}
    settings = {key: value for key, value in given.items() if value}
    with tempfile.TemporaryDirectory(prefix="verify-") as scratch:
        order = Order(str(folder.path), scratch, start, end, [], options.trust, options.saved_code, settings)
        result = rerun(order, load_script("train").train, Processes())
    if result.difference:
        print(report_of(result, history, order, "--saved-code"))
        return FOUND_FAULT
    print(
        f"Verified: steps {start + 1} to {end} give the same bits, in {result.values:,} logged values "
        f"and the weights of {result.checkpoints} checkpoint{'s' * (result.checkpoints != 1)}."
    )
    if changes := list(changes_since(result, history, order)):
        print("That is in spite of:", *changes, sep="\n  ")
    return 0
