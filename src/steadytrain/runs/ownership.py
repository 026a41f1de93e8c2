"""Tells the user's own folders from a stranger's, and a tool's output from data, by a record that lies outside them."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from steadytrain.errors import UsageError, WriteError
from steadytrain.files.io import write_text


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def state_folder() -> Path:
    """Returns the folder under the user's home for what is noted about their runs."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "steadytrain")


def _record_of(identity: str) -> Path:
    return state_folder() / "own" / _digest(identity)


def _record_of_output(path: Path) -> Path:
    found = path.stat()
    return _record_of(f"output {found.st_ino} {found.st_size} {found.st_mtime_ns}")


def note_own_output(path: Path) -> None:
    """Records that a tool has written this file, so that a later command does not take it for the user's data."""
    with suppress(WriteError, OSError):
        write_text(_record_of_output(path), "")


def is_own_output(path: Path) -> bool:
    """Returns whether a tool has written and recorded this file, and nobody has changed it since."""
    return os.path.exists(_record_of_output(path))


def note_own_text(text: str) -> None:
    """Records that the user has typed this text here, such as the overrides of a pin."""
    with suppress(WriteError, OSError):
        write_text(_record_of(f"text {text}"), "")


def is_own_text(text: str) -> bool:
    """Returns whether `note_own_text` has recorded this text."""
    return os.path.exists(_record_of(f"text {text}"))


class Ownership:
    """Records, under the user's home, that a folder is their own and which of its settings they chose.

    A folder is known by its lock's inode and change time, which a move keeps and no copy or archive can forge.
    """

    def __init__(self, folder: Path, lock: Path) -> None:
        self._folder, self._lock = folder, lock

    def _record(self) -> Path:
        lock = self._lock.lstat()
        return _record_of(f"{lock.st_ino} {lock.st_ctime_ns}")

    def chosen(self) -> set[str] | None:
        """Returns the digests of the user's own settings, or None if the folder is not known as theirs."""
        try:
            return set(self._record().read_text().split())
        except OSError:
            return None

    def claim(self, settings: Iterable[str] = ()) -> None:
        """Notes the folder as the user's, and these settings, which name code, as the user's choice."""
        self._add(set(map(_digest, settings)))

    def inherit(self, parent: "Ownership") -> None:
        """Notes all that the user has chosen for a branch's parent as their choice for the branch too."""
        self._add(parent.chosen() or set())

    def _add(self, digests: set[str]) -> None:
        with suppress(WriteError, OSError):  # Without a writable home, the run will only need --trust.
            write_text(self._record(), "\n".join(sorted(digests | (self.chosen() or set()))))

    def vouches_for(self, setting: str) -> bool:
        """Returns whether the user has chosen this setting for this folder, so that its code may run."""
        return _digest(setting) in (self.chosen() or ())

    def check_links(self, trust: bool) -> None:
        """Refuses a stranger's folder from which reading or writing could reach anything else."""
        if trust or self.chosen() is not None:
            return
        inside, waiting = self._folder.resolve(), [self._folder]
        while waiting:
            with suppress(FileNotFoundError, PermissionError), os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    if entry.is_symlink():
                        if not Path(os.path.realpath(entry)).is_relative_to(inside):
                            raise _refusal(entry.path, "a link out of the folder")
                    elif entry.is_dir():
                        waiting.append(Path(entry))
                    elif not entry.is_file():
                        raise _refusal(entry.path, "a pipe or a device")


def _refusal(path: str, what: str) -> UsageError:
    return UsageError(
        f"{path} is {what}, and the folder is not known as your own. Delete it, or if you trust whoever made the "
        "folder, add --trust (to train, trust=true)."
    )
