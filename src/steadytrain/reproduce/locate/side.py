"""One side of a comparison: a process that has built a run with one version of the code, and traces steps on request.

`Side` is the asking end, and server.py answers. They talk through the worker's standard input, which is a socket and
which torchrun passes on.
"""

import importlib
import logging
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import TimeoutExpired
from typing import TYPE_CHECKING, Any

from steadytrain.errors import UsageError, describe_error
from steadytrain.files.io import read_json, sha256, write_json
from steadytrain.runs import RunFolder
from steadytrain.runs.code import SCRIPT, KeptCode, code_in_use, switch_to

if TYPE_CHECKING:
    from steadytrain.reproduce.rerun import Order
    from steadytrain.runs.record import Start

_SECONDS_TO_END = 3.0
_PACKAGE = str(__package__).partition(".")[0]


class SideError(UsageError):
    """A side's code has raised, or its process has ended."""


class Side:
    """Sends requests to a worker's `server.Server`. Each answer is a list, with an entry for each of its processes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def ask(self, method: str, *arguments: Any) -> None:
        """Has the worker call a method, and does not wait, so that both sides can work at once."""
        with suppress(OSError):  # `answer` reports it.
            self._connection.send_bytes(pickle.dumps((method, arguments)))

    def answer(self) -> Any:
        """Waits for the result, which may be a `SideError`."""
        try:
            answers = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return SideError("Its process has ended, with the error above.")
        return SideError(answers) if isinstance(answers, str) else answers


@contextmanager
def open_side(order: "Order", start: "Start", checkpoint: Path | None) -> Iterator[Side]:
    """Starts a worker for the order's stretch, and ends it afterwards."""
    from steadytrain.reproduce.rerun import started

    contents = {
        "order": asdict(order),
        "code": start.code if order.saved_code else None,
        "sender": os.getpid(),
    }
    write_json(
        order_file := Path(order.scratch, ".side.json"),
        contents | {"checkpoint": checkpoint and str(checkpoint)},
    )
    ours, theirs = socket.socketpair()
    # The two sides share the cores, and threads that spin while they wait would slow both many times over.
    with started("locate.side", start, order_file, theirs, OMP_WAIT_POLICY="PASSIVE") as worker:
        theirs.close()
        try:
            with Connection(ours.detach()) as end:
                yield Side(end)
        finally:
            # It ends by itself now, which torchrun does more quietly than on a signal.
            with suppress(TimeoutExpired):
                worker.wait(_SECONDS_TO_END)


def main(order_file: Path) -> None:
    """Switches to the kept code if the order asks for it, and serves requests until the other end closes."""
    contents, kept = read_json(order_file), None
    if contents["code"] is not None and not code_in_use():
        kept = KeptCode.read(RunFolder(contents["order"]["run"]), contents["code"])
        if _traces_as_today(kept):
            switch_to(kept)
            importlib.import_module(f"{__package__}.side").main(order_file)
            return
    # These imports wait until the code is chosen, or the kept code would have to import them all again.
    from steadytrain.hardware.processes import connect, end_with
    from steadytrain.launch.console import log_to_console
    from steadytrain.launch.script import load_script
    from steadytrain.reproduce.locate.server import Server
    from steadytrain.reproduce.rerun import Order

    # A kept package that traces otherwise gives way to today's, and so does its script. The user's own files still count.
    script = load_script() if kept and f"{_PACKAGE}/__init__.py" in kept.files else None
    if kept:
        own = (name for name in kept.files if name != SCRIPT and not name.startswith(f"{_PACKAGE}/"))
        switch_to(replace(kept, files={name: kept.files[name] for name in own}))
    log_to_console(is_main=False)
    logging.getLogger().setLevel(logging.ERROR)
    end_with(contents["sender"])
    processes, connection = connect(), Connection(os.dup(0))
    checkpoint = contents["checkpoint"] and Path(contents["checkpoint"])
    server = Server(Order(**contents["order"]), (script or load_script()).build, processes, checkpoint)
    while request := processes.on_main(lambda: _received(connection)):
        method, arguments = pickle.loads(request)
        try:
            answers: Any = processes.gather(pickle.dumps(getattr(server, method)(*arguments)))
            answers = list(map(pickle.loads, answers))
        except Exception as error:
            answers = describe_error(error)
        if processes.is_main:
            with suppress(OSError):
                connection.send_bytes(pickle.dumps(answers))
    os._exit(0)  # Nothing is worth waiting for, such as a loader's workers.


def _traces_as_today(kept: KeptCode) -> bool:
    """Returns whether the kept package has this very folder. With another, its answers might not be understood."""
    return all(
        (name := f"{_PACKAGE}/reproduce/locate/{path.name}") in kept.files
        and kept.files[name].sha256 == sha256(path)
        for path in Path(__file__).parent.glob("*.py")
    )


def _received(connection: Connection) -> bytes:
    try:
        return connection.recv_bytes()
    except (EOFError, OSError):
        return b""


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except KeyboardInterrupt:  # Ctrl-C reaches the asking process too, which speaks for both.
        os._exit(130)
