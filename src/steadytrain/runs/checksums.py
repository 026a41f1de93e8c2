"""Checksums of a run's files, so that no damaged one is believed. Saved states have theirs in a manifest.

The checksums of FOLDER/NAME are in FOLDER/.checksums/NAME. That list only grows, and gains a checksum before the
content appears. So a kill at any moment, or a reader beside the writer, never makes a sound file look damaged.
A file without a list, as in an older run, is taken as it is.
"""

import hashlib
import os
import shutil
import tempfile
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
    with writing(folder):
        list_of(folder).unlink(missing_ok=True)
        fill(folder)
    write_text(list_of(folder), to_json(_checksums_in(folder), 2))


def renew_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    """Replaces those of its files that `fill` writes. Each stays whole, since the run may have no other copy."""
    known = _listed_in(folder) or _checksums_in(folder)
    with writing(folder), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        fill(fresh := Path(scratch, folder.name))
        now = known | _checksums_in(fresh)
        for name in (name for name in now if now[name] != known.get(name)):
            list_of(folder).unlink(missing_ok=True)
            with replacing(folder / name) as temporary:
                shutil.copyfile(fresh / name, temporary)
    write_text(list_of(folder), to_json(now, 2))


def check_folder(folder: Path) -> None:
    for name, checksum in _listed_in(folder).items():
        if ".." in Path(name).parts or name.startswith("/") or not (folder / name).is_file():
            raise damaged(folder / name, folder, "is missing")
        if sha256(folder / name) != checksum:
            raise damaged(folder / name, folder)


def _checksums_in(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file())
    return {str(path.relative_to(folder)): sha256(path) for path in files}


def _listed_in(folder: Path) -> dict[str, str]:
    try:
        return {**parse_json(read_limited(list_of(folder), JSON_BYTES), list_of(folder))}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise DamagedError(f"{list_of(folder)} is damaged. Delete it, to take {folder} as it is.") from None
