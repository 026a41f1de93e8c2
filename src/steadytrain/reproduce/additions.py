"""Gathers what a rerun logs beyond the run's record, for `inspect`."""

import math
from collections import deque
from collections.abc import Collection

from steadytrain.contracts import Line
from steadytrain.engine import Trainer
from steadytrain.loggers.inspected import Inspected
from steadytrain.loggers.metrics import MEASURED
from steadytrain.reproduce.comparing import RecordCheck
from steadytrain.state.digests import digest
from steadytrain.state.snapshot import is_within


class Additions:
    """Writes the added values to the scratch folder, each once the record has been matched at its step or later.

    So whatever is there after an interruption belongs to the run.
    """

    def __init__(self, trainer: Trainer, policies: Collection[str], is_from_start: bool) -> None:
        """Make it before the policies are started, since they may note the weights that they start from."""
        self._trainer, self._is_from_start = trainer, is_from_start
        self._policies = {
            key: policy
            for key, policy in trainer.policies.by_key.items()
            if key.partition(".")[2] in policies
        }
        self._as_built = trainer.attributes.snapshot(("model", *self._policies)), self._states()
        self._unchecked: deque[Line] = deque()
        self._log = Inspected(trainer.checkpoints.folder)
        # An added policy remembers earlier steps, which this rerun has not shown it. The rerun then ends.
        self.has_missed_steps = False

    def follow(self, check: RecordCheck) -> None:
        """Starts to gather what the check finds no record of."""
        self._check = check
        if self._trainer.processes.is_main:
            self._log.open()
            check.on_addition = self._unchecked.append
            self._trainer.metrics_log.listen(lambda *_: self.keep(max(check.same_steps, default=-math.inf)))

    def keep(self, last_step: float) -> None:
        """Writes the lines up to this step, unless the rerun has differed. Infinity also closes the files."""
        if self._unchecked and not self._is_from_start and not self._check.difference and self._has_state():
            self.has_missed_steps = True
            self._check.differ(self._unchecked[0].step, "an added policy has state")
        while self._unchecked and self._unchecked[0].step <= last_step and not self._check.difference:
            line = self._unchecked.popleft()
            self._log.append(
                line._replace(
                    values={tag: value for tag, value in line.values.items() if not tag.startswith(MEASURED)}
                )
            )
        if last_step == math.inf:
            self._log.close()

    def _has_state(self) -> bool:
        """Returns whether an added policy remembers anything, so that its values depend on where the rerun began."""
        attributes, states = self._as_built
        return self._states() != states or any(
            is_within(change.path, self._policies) for change in attributes.changes()
        )

    def _states(self) -> list[object]:
        return [digest(policy.state_dict()) for policy in self._policies.values()]
