"""Errors that end a command with a few plain lines instead of a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

FOUND_FAULT = 4  # the exit code of `verify` and `check`


class UsageError(Exception):
    """Bad config or input. The command exits with code 2."""


class DamagedError(UsageError):
    """A file of a run is not what the run wrote."""


class WriteError(Exception):
    """A file could not be written. The command exits with code 1."""


def describe_error(error: BaseException) -> str:
    """With its notes, which say where a dataset failed."""
    told = str(error) if isinstance(error, UsageError | WriteError) else f"{type(error).__name__}: {error}"
    return " ".join([told, *(f"({note})" for note in getattr(error, "__notes__", ()))])


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid choice nearest to `name`."""
    choices = sorted(map(str, valid))
    if not choices:
        return ""
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0)[0]
    others = f" Valid: {', '.join(choices)}." if 1 < len(choices) <= 24 else ""
    return f"Did you mean '{nearest}'?{others}"


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{needed_for} needs the package '{module}'. In the project's folder, run: pip install '.[{extra}]'\n"
            f"For an installed package: pip install '{__package__}[{extra}]'"
        ) from error
