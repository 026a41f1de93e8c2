"""Notices a process that the others are waiting for, names it, and ends the run."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from steadytrain.hardware.processes import TIMEOUT_MINUTES, Processes

log = logging.getLogger(__name__)

_WARNING_MINUTES = 10.0
_POLL_SECONDS = 2.0
_VERDICT = "watchdog/verdict"


class Watchdog:
    """Ends the run once it has waited `minutes` for a process. Use it as a context manager, in every process.

    A thread in each process posts how many collectives it has entered. Any that has entered fewer is waited for.
    """

    def __init__(self, processes: Processes, record: Callable[[str], None]) -> None:
        """On a timeout, one process calls `record` with the reason, and then all exit."""
        self._processes, self._store, self._record = processes, processes.store, record
        self.minutes = TIMEOUT_MINUTES
        self.step: Callable[[], int] = lambda: 0  # returns the step in progress
        self._entered: list[int] = []
        self._since, self._has_warned = time.monotonic(), False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        if self._processes.count > 1 and self._store:
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)

    def _watch(self) -> None:
        while not self._done.wait(min(_POLL_SECONDS, self.minutes * 60 / 8)):
            with suppress(RuntimeError):  # the store may go when another process fails
                self._look()

    def _look(self) -> None:
        rank, entered = self._processes.rank, self._processes.collectives_entered()
        if entered != self._entered:
            self._entered, self._since, self._has_warned = entered, time.monotonic(), False
        self._store.set(f"watchdog/{rank}", json.dumps([entered, self.step()]))
        if self._store.check([_VERDICT]):
            os._exit(1)  # the main thread is stuck, so nothing can be unwound
        waited = (time.monotonic() - self._since) / 60
        late = self._late() if waited >= min(self.minutes, _WARNING_MINUTES) else {}
        if not late or any(other not in late for other in range(rank)):  # the lowest waiting rank reports
            return
        who = " and ".join(f"process {other} (last seen at step {step})" for other, step in late.items())
        told = f"At step {self.step()}, the run has waited {waited:.3g} minutes for {who}"
        if waited >= self.minutes:
            self._record(f"{told}, which is past parallel.timeout_minutes")
            self._store.set(_VERDICT, told)
            os._exit(1)
        if not self._has_warned:
            log.error("%s. It ends after %g (parallel.timeout_minutes).", told, self.minutes)
            self._has_warned = True

    def _late(self) -> dict[int, int]:
        """Returns the last posted step of each process that is behind this one, by rank."""
        late = {}
        for rank in range(self._processes.count):
            key = f"watchdog/{rank}"
            theirs, step = json.loads(self._store.get(key)) if self._store.check([key]) else ([0, 0], 0)
            if any(count < mine for count, mine in zip(theirs, self._entered, strict=True)):
                late[rank] = step
        return late
