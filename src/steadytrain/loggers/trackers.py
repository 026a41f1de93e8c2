"""Calls a run's loggers so that none can end the run or change its numbers."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from steadytrain.contracts import Line, LoggedRun, Logger, Scalars, Values
from steadytrain.errors import UsageError, describe_error
from steadytrain.files.trees import leaves
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_FIRST_REST_SECONDS = 60.0


class Trackers:
    """A run's loggers. One that fails is paused, twice as long each time, and then opened again to catch up."""

    def __init__(
        self, loggers: Mapping[str, Logger], folder: RunFolder, lines: Callable[[], Iterator[Line]]
    ) -> None:
        for name, logger in loggers.items():
            if not all(
                callable(getattr(logger, method, None)) for method in ("open", "write", "rewind", "close")
            ):
                raise UsageError(f"logger.{name} must be a subclass of steadytrain.contracts.Logger.")
        self._loggers, self._folder, self._lines = loggers, folder, lines
        self._run: LoggedRun | None = None
        self._resting: dict[str, float] = {}  # when each paused logger is tried again
        self._failures = dict.fromkeys(loggers, 0)

    def rewind(self, step: int) -> None:
        """Tells the loggers that what they have for later steps no longer holds. The first call also opens them."""
        if not self._loggers:
            return
        is_first, is_resumed = self._run is None, self._folder.record().id is not None
        if is_first:
            self._run = self._describe_run()
        for name in self._loggers:
            if is_first:
                self._call(name, "open", self._run)
            if (is_resumed or not is_first) and name not in self._resting:
                self._call(name, "rewind", step)

    def _describe_run(self) -> LoggedRun:
        folder = self._folder
        run_id = folder.record().id
        if run_id is None or _is_copy(folder):
            run_id = uuid.uuid4().hex
        folder.update(id=run_id, id_used_in=str(folder.path))
        config = folder.settings() if folder.config.exists() else {}
        return LoggedRun(run_id, folder.path, dict(leaves(config)), self._lines)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        """Passes a line to the loggers. It must be on file already, since a reopened logger catches up from there."""
        for name in self._loggers:
            if name not in self._resting:
                self._call(name, "write", axis, step, epoch, values)
            elif time.monotonic() >= self._resting[name]:
                self._call(name, "open", self._run)

    def close(self, status: str, metrics: Scalars) -> None:
        """Closes the loggers with the run's status and final metrics. A paused logger is first opened again."""
        for name in self._loggers if self._run else ():
            if name not in self._resting or self._call(name, "open", self._run):
                self._call(name, "close", status, metrics)
        self._loggers = {}

    def _call(self, name: str, method: str, *arguments: Any) -> bool:
        try:
            with generators_preserved():
                getattr(self._loggers[name], method)(*arguments)
        except (Exception, SystemExit) as error:
            self._resting[name] = time.monotonic() + _FIRST_REST_SECONDS * 2 ** self._failures[name]
            self._failures[name] += 1
            log.warning(
                "logger.%s has failed to %s: %s. The run goes on, and its folder has every value.",
                name,
                method,
                describe_error(error).rstrip("."),
            )
            return False
        self._resting.pop(name, None)
        return True


def _is_copy(folder: RunFolder) -> bool:
    """Returns whether the folder is a copy of a run that still exists, and so needs its own id in the trackers.

    A moved run keeps its id. A copy that did would mix its curves with the original's.
    """
    record = folder.record()
    with suppress(OSError, UsageError):
        original = RunFolder(record.id_used_in or folder.path)
        return not original.path.samefile(folder.path) and original.record().id == record.id
    return False
