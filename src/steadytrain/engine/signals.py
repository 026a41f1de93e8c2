"""Stop signals set a flag, and the loop acts on it between steps."""

import os
import signal
import threading
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class InterruptedAtStart(BaseException):
    """A signal came while there was nothing yet to save."""


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.deferring = False  # until training begins, a signal raises at once
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def any(self) -> bool:
        return bool(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self.received:
            os.write(2, b"\nLeaving at once. The last checkpoint is intact.\n")
            os._exit(128 + number)
        self.received.append(number)
        if not self.deferring:
            self.deferring = True
            raise InterruptedAtStart
        if number == signal.SIGINT:
            os.write(2, b"\nFinishing the step and saving. Ctrl-C again leaves at once.\n")
