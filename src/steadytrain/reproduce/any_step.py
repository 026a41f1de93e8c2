"""Gives a run's state at a step for which it has kept no checkpoint, by a rerun from the one before."""

import atexit
import logging
import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.launch.script import load_script
from steadytrain.reproduce.diagnosis import report_of
from steadytrain.reproduce.history import History
from steadytrain.reproduce.rerun import Order, latest_start, rerun
from steadytrain.runs import RunFolder
from steadytrain.runs.catalog import Checkpoint, list_checkpoints
from steadytrain.runs.code import KeptCode, check_usable
from steadytrain.runs.folder import step_name

log = logging.getLogger(__name__)


def rerun_checkpoint(folder: RunFolder, step: int, trust: bool) -> Checkpoint:
    """Returns a checkpoint of this step. It lies in a temporary folder, which goes when the process ends."""
    scratch = temporary_folder()
    state_at(History(folder), step, scratch, trust)
    return list_checkpoints(RunFolder(scratch))[-1]


def temporary_folder() -> Path:
    """Returns a new folder that lasts as long as the process, since weights may be read from it at any time."""
    atexit.register(shutil.rmtree, path := tempfile.mkdtemp(prefix="steadytrain-step-"), ignore_errors=True)
    return Path(path)


def state_at(history: History, step: int, scratch: Path, trust: bool) -> Path:
    """Returns the path of the run's checkpoint of a step, or of one that a rerun has saved in `scratch`."""
    folder = history.folder
    if step > history.last_step:
        raise UsageError(f"{folder.path} has no step {step}: it has reached only step {history.last_step}.")
    if (start := latest_start(folder, step)) == step > 0:
        return folder.checkpoints / step_name(step)
    log.info("Step %d has no checkpoint, so the run is rerun from step %d.", step, start)
    scratch.mkdir(exist_ok=True)
    order = Order(
        str(folder.path), str(scratch), start, step, [step], trust, may_use_kept_code(history, trust)
    )
    with redirect_stdout(sys.stderr):
        result = rerun(order, load_script().build, Processes())
    if result.difference:
        raise UsageError(
            f"The weights of step {step} cannot be had again.\n{report_of(result, history, order, '')}"
        )
    return RunFolder(scratch).checkpoints / step_name(step)


def may_use_kept_code(history: History, trust: bool) -> bool:
    """Returns whether all the run's code is there and trusted. It gives the run's numbers, whatever was edited since."""
    with suppress(UsageError):
        for stretch in history.stretches:
            check_usable(KeptCode.read(history.folder, stretch.start.code), trust, "")
        return True
    return False
