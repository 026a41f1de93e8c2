"""Notices a process that the others are waiting for, names it, and ends the run."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from steadytrain.processes import Processes

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 120.0  # one process may spend long preparing a corpus
_WARNING_MINUTES = 10.0
_POLL_SECONDS = 2.0


class Watchdog:
    """A thread in each process posts how many collectives it has entered. Whoever has entered fewer is waited for."""

    def __init__(self, processes: Processes, record: Callable[[str], None]) -> None:
        """One process calls `record` with the reason, before all leave."""
        self._processes, self._record = processes, record
        self.minutes = DEFAULT_MINUTES
        self.step: Callable[[], int] = int  # the one in hand
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        if self._processes.count > 1 and self._processes.store:
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)

    def _watch(self) -> None:
        store, rank = self._processes.store, self._processes.rank
        entered, since, warned = -1, math.inf, False
        while not self._done.wait(min(_POLL_SECONDS, self.minutes * 60 / 8)):
            if entered != (entered := self._processes.collectives_entered()):
                since, warned = time.monotonic(), False
            waited = (time.monotonic() - since) / 60
            with suppress(
                RuntimeError
            ):  # the store goes when another process fails, and torchrun then ends this one
                store.set(f"watchdog/{rank}", f"{entered} {self.step()}")
                if store.check(["watchdog/verdict"]):
                    os._exit(1)  # the main thread is stuck, so nothing can be unwound
                if waited < min(self.minutes, _WARNING_MINUTES) or not (late := self._late(entered)):
                    continue
                who = " and ".join(f"process {other} (at step {step})" for other, step in late.items())
                told = f"At step {self.step()}, the run has waited {waited:.3g} minutes for {who}"
                if rank != min(set(range(self._processes.count)) - late.keys()):
                    continue
                if waited >= self.minutes:
                    self._record(f"{told}, which is past parallel.timeout_minutes")
                    store.set("watchdog/verdict", told)
                elif not warned:
                    log.error("%s. It ends after %g (parallel.timeout_minutes).", told, self.minutes)
                    warned = True

    def _late(self, entered: int) -> dict[int, int]:
        """The step of each process that is behind this one."""
        store, late = self._processes.store, {}
        for rank in range(self._processes.count):
            key = f"watchdog/{rank}"
            theirs, step = map(int, store.get(key).split()) if store.check([key]) else (0, 0)
            if theirs < entered:
                late[rank] = step
        return late
