"""Errors that end a command with a few plain lines instead of a traceback, and imports of what may be missing."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

FOUND_FAULT = 4  # the exit code of `verify` and `check`

# A fork may delete any of these. The rest of the package reaches them only through `import_optional`.
OPTIONAL_FOLDERS = (
    *("reproduce", "sweeps", "notebook", "checks", "report", "huggingface"),
    *("data/text", "data/chat", "data/table", "data/images"),
)


class UsageError(Exception):
    """Bad config or input. The command exits with code 2."""


class DamagedError(UsageError):
    """A file of a run is not what the run wrote."""


class WriteError(Exception):
    """A file could not be written. The command exits with code 1."""


def describe_error(error: BaseException) -> str:
    """Returns an error's message for the user, followed by its notes, which say where a dataset failed."""
    told = str(error) if isinstance(error, UsageError | WriteError) else f"{type(error).__name__}: {error}"
    return " ".join([told, *(f"({note})" for note in getattr(error, "__notes__", ()))])


def suggest(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence that names the valid choice nearest to `name`, or "" if there are no choices."""
    choices = sorted(map(str, valid))
    if not choices:
        return ""
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0)[0]
    others = f" Valid: {', '.join(choices)}." if 1 < len(choices) <= 24 else ""
    return f"Did you mean '{nearest}'?{others}"


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Imports an optional dependency, or raises a `UsageError` that says which pip extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(f"the package '{module}'", extra, needed_for) from error


def missing_extra(what: str, extra: str, needed_for: str) -> UsageError:
    """Returns the error for something that is not installed, with the commands that install it."""
    return UsageError(
        f"{needed_for} needs {what}. In a fork, run: make setup\n"
        f"For an installed package: pip install '{__package__}[{extra}]'"
    )


def deleted_folder(name: str) -> str | None:
    """Returns the optional folder that a dotted name within the package lies in, if the fork has deleted it."""
    roots = sys.modules[str(__package__)].__path__
    for folder in OPTIONAL_FOLDERS:
        is_inside = f"{name}.".startswith(f"{folder.replace('/', '.')}.")
        # Git leaves a folder behind while there is a __pycache__ in it.
        if is_inside and not any(Path(root, folder, "__init__.py").exists() for root in roots):
            return folder
    return None


def refuse_if_deleted(name: str, needed_for: str) -> None:
    """Raises a one-line error if a dotted name lies in an optional folder that the fork has deleted."""
    if folder := deleted_folder(name.removeprefix(f"{__package__}.")):
        raise UsageError(f"{needed_for} needs src/{__package__}/{folder}/, which this fork has deleted.")


def import_optional(module: str, needed_for: str) -> ModuleType:
    """Imports a module of this package, such as "sweeps.launching", whose folder a fork may have deleted."""
    refuse_if_deleted(module, needed_for)
    return importlib.import_module(f"{__package__}.{module}")
