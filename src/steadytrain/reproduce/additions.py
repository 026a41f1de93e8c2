"""Gathers what a rerun logs beyond the run's record, for `inspect`."""

import math
from collections import deque

from steadytrain.contracts import Line
from steadytrain.engine import Trainer
from steadytrain.loggers.inspected import Inspected
from steadytrain.loggers.metrics import MEASURED
from steadytrain.reproduce.comparing import RecordCheck


class Additions:
    """Writes the added values to the scratch folder, each once the record has been matched at its step or later.

    So whatever is there after an interruption belongs to the run. Only the main process makes one.
    """

    def __init__(self, trainer: Trainer, check: RecordCheck) -> None:
        self._check, self._log = check, Inspected(trainer.checkpoints.folder)
        self._unchecked: deque[Line] = deque()
        self._log.open()
        check.on_addition = self._unchecked.append
        trainer.metrics_log.listen(lambda *_: self._keep(max(check.same_steps, default=-math.inf)))

    def _keep(self, last_step: float) -> None:
        while self._unchecked and self._unchecked[0].step <= last_step and not self._check.difference:
            line = self._unchecked.popleft()
            values = {tag: value for tag, value in line.values.items() if not tag.startswith(MEASURED)}
            self._log.append(line._replace(values=values))

    def close(self) -> None:
        """Writes the rest, once the rerun has been checked to its end."""
        self._keep(math.inf)
        self._log.close()
