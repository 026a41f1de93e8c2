"""The contract for loggers, which send a run's values to places besides its own folder."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.contracts.common import Scalars
from steadytrain.contracts.media import Values


class Line(NamedTuple):
    """The values that were logged at one moment."""

    axis: str  # "step" or "epoch"
    step: int
    epoch: int
    values: Values


class LoggedRun(NamedTuple):
    """The run that a logger is to follow."""

    id: str  # the same after every resume
    folder: Path
    settings: Mapping[str, Any]  # the saved config, by dotted key and without secrets
    lines: Callable[[], Iterator[Line]]  # reads the run's lines so far, for a logger that has to catch up


class Logger:
    """Follows a run, in its main process. An error in any of these methods gives a warning, and training goes on."""

    def open(self, run: LoggedRun) -> None:
        """Begins to follow the run. It is called at each start of the run, and again some time after an error."""

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        """Logs a line of values by tag. `axis`, "step" or "epoch", says which index to plot them against."""

    def rewind(self, step: int) -> None:
        """Withdraws what was written for later steps. It is called after a resume or a rollback."""

    def close(self, status: str, metrics: Scalars) -> None:
        """Ends the log with the run's status, and the metrics of the latest validation and of the test."""
