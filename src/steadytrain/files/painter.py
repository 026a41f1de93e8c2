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
    """Draws charts to PNG files in a helper process. In a thread, matplotlib would hold the GIL for a second."""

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
        """Asks for a chart to be drawn to `path`, and returns at once. A newer chart for a path replaces an older.

        `incident` is a step to mark. With `last`, the chart is left to `close`, and no process is started for it.
        """
        self._wanted[path] = panels, incident
        if not last:
            with suppress(OSError):  # `close` draws again what fails here or in the thread, and raises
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
        """Ends the helper process. With `finish`, the charts that are still pending are drawn in this process."""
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
    """Starts the helper outside the group that Ctrl-C reaches. It ends with its input, so it outlives no kill."""
    return subprocess.Popen(
        [sys.executable, "-P", plotting.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
