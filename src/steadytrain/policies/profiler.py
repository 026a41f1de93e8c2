"""The timing profile of each epoch, and a `torch.profiler` trace on request."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from steadytrain.contracts import (
    EpochFinished,
    Policy,
    RunFinished,
    RunStarted,
    Scalars,
    StepFinished,
    StepStarted,
)
from steadytrain.contracts.settings import Count
from steadytrain.files.io import replacing

log = logging.getLogger(__name__)


@dataclass
class Profiler(Policy):
    """Logs the time/* tags, and can print them or record a trace."""

    print: bool = False
    trace_from: Count | None = None  # the first step of the trace
    trace_steps: Count = 5

    untracked = ("_trace",)

    def __post_init__(self) -> None:
        self._trace: Any = None

    def run_started(self, event: RunStarted) -> None:
        self._run = event

    def step_started(self, event: StepStarted) -> None:
        if event.step == self.trace_from and self._run.is_main and self._trace is None:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()

    def step_finished(self, event: StepFinished) -> None:
        if self._trace is not None and event.step >= (self.trace_from or 0) + self.trace_steps - 1:
            self._write_trace()

    def _write_trace(self) -> None:
        trace, self._trace = self._trace, None
        trace.stop()
        path = self._run.folder / "traces" / f"step_{self.trace_from:09d}.json"
        with replacing(path) as temporary:
            trace.export_chrome_trace(str(temporary))
        log.info("Wrote %s, for Perfetto or chrome://tracing", path)

    def epoch_finished(self, event: EpochFinished) -> Scalars:
        if self.print:
            rows = "".join(
                f"\n  {tag:<24}{1000 * seconds:>12,.2f} ms" for tag, seconds in event.timing.items()
            )
            log.info("Profile of epoch %d:%s", event.epoch, rows)
        return event.timing

    def run_finished(self, event: RunFinished) -> None:
        if self._trace is not None:
            self._write_trace()
