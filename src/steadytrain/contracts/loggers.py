"""Where a run's values go, besides its own folder."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.contracts.common import Scalars
from steadytrain.contracts.media import Values


class Line(NamedTuple):
    """What was logged at one moment."""

    axis: str  # "step" or "epoch"
    step: int
    epoch: int
    values: Values


class LoggedRun(NamedTuple):
    """The run that a logger is to follow."""

    id: str  # the same after every resume
    folder: Path
    settings: Mapping[str, Any]  # the saved config, by dotted key and without secrets
    lines: Callable[[], Iterator[Line]]  # all that stand so far, for a logger that has to catch up


class Logger:
    """Follows a run, in its main process. An error in any of these methods gives a warning, and training goes on."""

    def open(self, run: LoggedRun) -> None:
        """At each start of the run, and some time after an error."""

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        pass

    def rewind(self, step: int) -> None:
        """After a resume or a rollback: what was written for later steps no longer stands."""

    def close(self, status: str, metrics: Scalars) -> None:
        """`metrics` are the latest validation's, and the test's."""
