"""Draws plots without holding up training."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadytrain.errors import WriteError
from steadytrain.files import plotting
from steadytrain.files.io import write_bytes


class Painter:
    """It draws in a process of its own: in a thread, matplotlib would keep Python's lock from training for a second."""

    def __init__(self, write: Callable[[Path, bytes], None] = write_bytes) -> None:
        self._write_file = write
        self._wanted: dict[Path, Any] = {}  # the latest chart for each file
        self._drawn: dict[Path, Any] = {}
        self._helper: tuple[subprocess.Popen[bytes], ThreadPoolExecutor] | None = None

    def paint(
        self,
        path: Path,
        panels: Mapping[str, plotting.Series],
        incident: int | None = None,
        last: bool = False,
    ) -> None:
        """Returns at once. The `last` is left to `close`, and starts no process."""
        self._wanted[path] = panels, incident
        if not last:
            with suppress(OSError):  # here and below: `close` tries again, and reports
                process, thread = self._helper = self._helper or (_start_process(), ThreadPoolExecutor(1))
                thread.submit(self._have_drawn, process, path)

    def _have_drawn(self, process: Any, path: Path) -> None:
        if (chart := self._wanted[path]) is not self._drawn.get(path):
            with suppress(OSError, EOFError, pickle.UnpicklingError, WriteError):
                pickle.dump(chart, process.stdin)
                process.stdin.flush()
                self._write(path, pickle.load(process.stdout))
                self._drawn[path] = chart

    def close(self, finish: bool = True) -> None:
        """Ends the process. Training is over, so what is left is drawn here."""
        if self._helper:
            (process, thread), self._helper = self._helper, None
            with suppress(OSError), process:
                process.kill()
                thread.shutdown(cancel_futures=True)
        wanted, self._wanted = self._wanted, {}
        for path, chart in wanted.items():
            if finish and chart is not self._drawn.get(path):
                self._write(path, plotting.png(*chart))

    def _write(self, path: Path, png: bytes) -> None:
        if path.parents[1].is_dir():  # a plot must not bring back a folder that was deleted
            self._write_file(path, png)


def _start_process() -> "subprocess.Popen[bytes]":
    """Outside the group that Ctrl-C reaches. It ends when its input does, so it outlives no kill."""
    return subprocess.Popen(
        [sys.executable, "-P", plotting.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
