"""What policies, signals and the clock have asked the loop to do, agreed between all processes."""

import signal
from dataclasses import dataclass
from typing import NamedTuple

from steadytrain.contracts import Pause, Save, Stop
from steadytrain.engine.policies import Policies
from steadytrain.engine.progress import Progress
from steadytrain.engine.signals import Signals
from steadytrain.errors import UsageError

_EXIT_CODES = {"completed": 0, "stopped": 0, "failed": 1, "diverged": 3, "interrupted": 75}


class Outcome(NamedTuple):
    status: str
    reason: str | None = None
    signal: int = 0

    @classmethod
    def of_signal(cls, number: int) -> "Outcome":
        return cls("interrupted", signal.Signals(number).name, number)

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else _EXIT_CODES[self.status]


@dataclass
class Orders:
    policies: Policies
    signals: Signals
    progress: Progress  # a stop is part of the run's state; an interruption is not
    revision: int
    save: bool = False
    interruption: Outcome | None = None

    def collect(self, save: bool = False) -> None:
        """Every process must call this at the same points."""
        if save:
            self.policies.requests.append(Save())
        if self.signals.received:
            self.policies.requests.append(Outcome.of_signal(self.signals.received[0]))
        for request in self.policies.agreed_requests():
            if isinstance(request, Save):
                self.save = True
            elif isinstance(request, Stop):
                self.progress.stop_reason = self.progress.stop_reason or request.reason
                self.progress.stop_revision = self.revision
            elif isinstance(request, Outcome):
                self.interruption = request
            elif isinstance(request, Pause):
                self.interruption = self.interruption or Outcome("interrupted", request.reason)
            else:
                raise UsageError(f"A policy may ask for {type(request).__name__} only during a step.")
