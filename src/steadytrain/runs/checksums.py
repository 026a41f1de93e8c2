"""Checksums of a run's files, so that no damaged one is believed. Saved states have theirs in a manifest.

The checksums of FOLDER/NAME are in FOLDER/.checksums/NAME. That list only grows, and gains a checksum before the
content appears. So a kill at any moment, or a reader beside the writer, never makes a sound file look damaged.
A file without a list, as in an older run, is taken as it is.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from steadytrain.errors import DamagedError
from steadytrain.files import replacing, sha256, to_json, write_text, writing
from steadytrain.limits import JSON_BYTES, parse_json, read_limited

FOLDER = ".checksums"
_DIGITS = 16  # of SHA-256: enough against accidents, and short enough to have one for each logged line


def list_of(path: Path) -> Path:
    """Returns where the checksums of a file or folder are."""
    return path.parent / FOLDER / path.name


def checksum_of(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:_DIGITS].encode()


def entry_for(content: bytes) -> bytes:
    """Returns what a list gains. The line break comes first, so that an entry torn by a kill spoils no later one."""
    return b"\n" + checksum_of(content)


def listed(path: Path) -> set[bytes] | None:
    """Returns the checksums that the file, or a line of it, may have; None if it has no list."""
    try:
        return set(list_of(path).read_bytes().split())
    except (FileNotFoundError, NotADirectoryError):
        return None


def start_list(path: Path, contents: Iterable[bytes]) -> None:
    with replacing(list_of(path)) as temporary, temporary.open("wb") as file:
        file.writelines(map(entry_for, contents))


def damaged(what: Path | str, path: Path, problem: str = "does not match its checksum") -> DamagedError:
    return DamagedError(
        f"{what} is damaged: it {problem}. Restore it from a copy. "
        f"If it was changed on purpose, or by an older release, delete {list_of(path)}."
    )


# Files that are written whole


def write(path: Path, content: bytes | str, last_check: Callable[[], None] = lambda: None) -> None:
    content = content.encode() if isinstance(content, str) else content
    with replacing(path, last_check) as temporary:
        temporary.write_bytes(content)
        if not list_of(path).exists():
            start_list(path, [content, *([path.read_bytes()] if path.exists() else [])])
            return
        with list_of(path).open("ab") as file:
            file.write(entry_for(content))
            file.flush()
            os.fsync(file.fileno())


def write_json(path: Path, value: Any, last_check: Callable[[], None] = lambda: None) -> None:
    write(path, to_json(value, indent=2) + "\n", last_check)


def check(path: Path, content: bytes | str) -> None:
    """Raises if `content`, which has just been read from the file, is not something that the run wrote there."""
    known = listed(path)
    if (
        known is not None
        and checksum_of(content.encode() if isinstance(content, str) else content) not in known
    ):
        raise damaged(path, path)


def read_text(path: Path, most: int = JSON_BYTES) -> str:
    try:
        text = read_limited(path, most)
    except UnicodeError:
        raise damaged(path, path, "is not text") from None
    check(path, text)
    return text


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return parse_json(text, path)
    except ValueError:
        raise DamagedError(f"{path} is damaged: it is not JSON. Restore it from a copy.") from None


# A folder that others' code fills


def write_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    """Has `fill` write to the folder, and lists what it then holds. In between it has no list."""
    with writing(list_of(folder)):
        list_of(folder).unlink(missing_ok=True)
    fill(folder)
    files = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file())
    write_text(list_of(folder), to_json({str(path.relative_to(folder)): sha256(path) for path in files}, 2))


def check_folder(folder: Path) -> None:
    try:
        expected = dict(parse_json(read_limited(list_of(folder), JSON_BYTES), list_of(folder)))
    except FileNotFoundError:
        return
    except (ValueError, TypeError):
        raise DamagedError(f"{list_of(folder)} is damaged. Delete it, to take {folder} as it is.") from None
    for name, checksum in expected.items():
        path = folder / str(name)
        if ".." in path.parts[len(folder.parts) :] or not (path.is_relative_to(folder) and path.is_file()):
            raise damaged(path, folder, "is missing")
        if sha256(path) != checksum:
            raise damaged(path, folder)
