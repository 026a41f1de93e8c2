"""Lets a run use its caller's process, and gives that back as it was."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from steadytrain.errors import UsageError
from steadytrain.files.redaction import redacted
from steadytrain.hardware.determinism import determinism_preserved
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.launch.console import console_handler

# Hydra, the random generators and torch's settings belong to the whole process, so runs take turns.
_TURN = threading.RLock()


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Gives a run the process, and afterwards restores the caller's generators, torch settings and logging.

    It also hides secrets in the message of a `UsageError`.
    """
    with _TURN, ExitStack() as undo:
        undo.enter_context(generators_preserved())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(determinism_preserved())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

        _borrow_logging(undo)
        try:
            yield
        except UsageError as error:
            error.args = tuple(redacted(part) if isinstance(part, str) else part for part in error.args)
            raise


def _borrow_logging(undo: ExitStack) -> None:
    """Lets every line reach train.log, while the caller's handlers, or else ours, show what its levels allow."""
    package, root = logging.getLogger("steadytrain"), logging.getLogger()
    level = package.getEffectiveLevel() if package.hasHandlers() or package.level else logging.INFO
    if not package.hasHandlers():
        package.addHandler(console := console_handler(os.environ.get("RANK", "0") == "0"))
        undo.callback(package.removeHandler, console)

    def is_shown(record: logging.LogRecord) -> bool:
        is_ours = record.name.partition(".")[0] == package.name
        if is_ours and (hidden := redacted(record.getMessage())) != record.getMessage():
            record.msg, record.args = hidden, ()
        return not is_ours or (record.levelno >= level and not getattr(record, "file_only", False))

    for handler in (*package.handlers, *root.handlers):
        handler.addFilter(is_shown)
        undo.callback(handler.removeFilter, is_shown)
    undo.callback(package.setLevel, package.level)
    package.setLevel(min(level, logging.INFO))
