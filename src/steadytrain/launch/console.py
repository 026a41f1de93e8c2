"""Logs to standard error and train.log, and shows errors to the user."""

import errno
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from steadytrain.errors import UsageError, WriteError, describe_error
from steadytrain.files.io import is_same_file
from steadytrain.files.redaction import redacted


class _Console(logging.Handler):
    """Writes to standard error, above the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        text = ("Warning: " if record.levelno == logging.WARNING else "") + redacted(self.format(record))
        with suppress(OSError):  # a closed terminal must not end the run
            if "tqdm" in sys.modules:
                sys.modules["tqdm"].tqdm.write(text, file=sys.stderr)
            else:
                print(text, file=sys.stderr, flush=True)


def console_handler(is_main: bool) -> logging.Handler:
    """Returns a handler for standard error that skips `file_only` records. Other processes show only errors."""
    console = _Console(logging.INFO if is_main else logging.ERROR)
    console.addFilter(lambda record: not getattr(record, "file_only", False))
    return console


def log_to_console(is_main: bool = True) -> None:
    """Sends the root logger's messages to standard error, replacing the handler of any earlier call."""
    root = logging.getLogger()
    root.setLevel(logging.INFO)
    others = (handler for handler in root.handlers if not isinstance(handler, _Console))
    root.handlers = [*others, console_handler(is_main)]
    for chatty in "matplotlib", "httpx", "httpx2":  # The last two would log each request to the Hub.
        logging.getLogger(chatty).setLevel(logging.WARNING)


@contextmanager
def logging_only(level: int) -> Iterator[None]:
    """Holds back this package's messages below a level, such as those of a run that a tool builds for its own ends."""
    package = logging.getLogger(__name__.partition(".")[0])
    before = package.level
    package.setLevel(level)
    try:
        yield
    finally:
        package.setLevel(before)


class LogFile(logging.Handler):
    """Writes train.log. It holds its lines until `begin`, so that a refused command changes no file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._file: TextIO | None = None
        self._held: list[str] = []

    def begin(self, path: Path) -> None:
        """Opens the file for appending. The lines held so far are written with the next record."""
        self.end()
        if is_same_file(path, 2):  # the console's lines go there already, and two writers would garble it
            path = Path(os.devnull)
        with suppress(OSError):  # a full disk is reported by the next write that matters
            self._file = path.open("a", encoding="utf-8")

    def end(self) -> None:
        """Closes the file, if it is open."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def emit(self, record: logging.LogRecord) -> None:
        """Writes a record with its secrets redacted, or holds it while no file is open."""
        self._held.append(redacted(self.format(record)) + "\n")
        if self._file:
            with suppress(OSError):
                self._file.writelines(self._held)
                self._file.flush()
            self._held.clear()


@contextmanager
def log_file() -> Iterator[LogFile]:
    """Yields a `LogFile` that receives the root logger's messages until the block ends."""
    handler = LogFile()
    logging.getLogger().addHandler(handler)
    try:
        yield handler
    finally:
        logging.getLogger().removeHandler(handler)
        handler.end()


class _Outliving:
    """A stream that goes quiet once its reader is gone, as `tee` is after Ctrl-C and a terminal after a hang-up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Any, *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Ignores a closed standard output or error, so that no `print` ends the run before it has saved."""
    out: Any = _Outliving(sys.stdout)
    err: Any = _Outliving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def wants_full_error() -> bool:
    """Returns whether HYDRA_FULL_ERROR=1 asks for the traceback of every error."""
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


def report_error(error: BaseException, full: bool, is_news: Callable[[str], bool] = bool) -> int:
    """Prints an error, and returns the exit code. A `UsageError` or `WriteError` gets a traceback only if `full`.

    `is_news` can hold back a message that another process has printed already.
    """
    plain = isinstance(error, UsageError | WriteError)
    if not plain or full:
        print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    elif is_news(told := redacted(f"Error: {describe_error(error)}")):
        print(told, file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1


def import_from_working_folder() -> None:
    """Lets a `_target_` name modules in the working folder, unless that is in a run, which may be a stranger's."""
    here = Path.cwd()
    if str(here) not in sys.path and not any(
        (folder / "run.json").exists() for folder in (here, *here.parents)
    ):
        sys.path.append(str(here))
