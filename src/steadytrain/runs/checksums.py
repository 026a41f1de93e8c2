"""Checksums of a run's files, so that no damaged one is believed.

A JSON object carries its own, so a copy that is made while the run replaces it is sound. Those of any other
FOLDER/NAME are in FOLDER/.checksums/NAME. That list only grows, and gains a checksum before the content appears. So a
kill at any moment, or a reader beside the writer, never makes a sound file look damaged.
A file without a checksum, as in an older run, is taken as it is.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from steadytrain.errors import DamagedError
from steadytrain.files.io import replacing, sha256, to_json, write_text, writing
from steadytrain.files.limits import JSON_BYTES, parse_json, read_limited

FOLDER = ".checksums"
_DIGITS = 16  # of SHA-256: enough against accidents, and short enough to have one for each logged line


def list_of(path: Path) -> Path:
    """Returns the path of the list that holds a file's or a folder's checksums."""
    return path.parent / FOLDER / path.name


def checksum_of(content: bytes) -> bytes:
    """Returns the short checksum that a list holds for this content."""
    return hashlib.sha256(content).hexdigest()[:_DIGITS].encode()


def entry_for(checksum: bytes) -> bytes:
    """Returns the bytes to append to a list. The line break comes first, so that a torn entry spoils no later one."""
    return b"\n" + checksum


def listed(path: Path) -> list[bytes] | None:
    """Returns the checksums that the file, or a line of it, may have, oldest first; None if it has no list."""
    try:
        return [entry for entry in list_of(path).read_bytes().split() if len(entry) == _DIGITS]
    except (FileNotFoundError, NotADirectoryError):
        return None


def add_to_list(path: Path, checksums: Iterable[bytes]) -> None:
    """Appends checksums to a file's list and syncs it. Call this before their content appears in the file."""
    entries = b"".join(map(entry_for, checksums))
    if not list_of(path).exists():
        with replacing(list_of(path)) as temporary:
            temporary.write_bytes(entries)
        return
    with writing(list_of(path)), list_of(path).open("ab") as file:
        file.write(entries)
        file.flush()
        os.fsync(file.fileno())


def damaged(what: Path | str, path: Path, problem: str = "does not match its checksum") -> DamagedError:
    """Returns the error for a damaged file or line `what`, whose checksums are in the list of `path`."""
    return DamagedError(
        f"{what} is damaged: it {problem}. Restore it from a copy. "
        f"If it was changed on purpose, or by an older release, delete {list_of(path)}."
    )


# JSON objects


def _checksum_of_json(value: Mapping[str, Any]) -> str:
    rest = {key: entry for key, entry in value.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def sealed(value: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the object as JSON will give it back, with the `checksum` of all else in it."""
    plain = json.loads(to_json(value))
    return {**plain, "checksum": _checksum_of_json(plain)}


def is_sealed(value: Mapping[str, Any]) -> bool:
    """Returns whether the object has a `checksum` that matches the rest of it."""
    return bool(value.get("checksum") == _checksum_of_json(value))


def unsealed(value: dict[str, Any], path: Path) -> dict[str, Any]:
    """Checks the `checksum` of an object that was read from `path`, if it has one, and returns the rest."""
    if "checksum" in value and not is_sealed(value):
        raise DamagedError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy. "
            'If it was changed on purpose, or by an older release, delete its "checksum" entry.'
        )
    return {key: entry for key, entry in value.items() if key != "checksum"}


def write_json(path: Path, value: Mapping[str, Any], last_check: Callable[[], None] = lambda: None) -> None:
    """Writes an object with its checksum, atomically. `last_check` may raise to keep the old file."""
    write_text(path, to_json(sealed(value), indent=2) + "\n", last_check)


def read_json(path: Path) -> dict[str, Any]:
    """Reads an object, checks its checksum if it has one, and returns it without."""
    try:
        return unsealed({**parse_json(read_limited(path, JSON_BYTES), path)}, path)
    except (ValueError, TypeError):
        raise DamagedError(f"{path} is damaged: it is no JSON object. Restore it from a copy.") from None


# Other files that are written whole


def write(path: Path, content: bytes | str) -> None:
    """Replaces a file atomically, and lists the new content's checksum first."""
    content = content.encode() if isinstance(content, str) else content
    with replacing(path) as temporary:
        temporary.write_bytes(content)
        # A file from before there were lists must still be sound if a kill keeps it from being replaced.
        unlisted = [path.read_bytes()] if path.exists() and not list_of(path).exists() else []
        add_to_list(path, map(checksum_of, [*unlisted, content]))


def check(path: Path, content: bytes | str) -> None:
    """Raises if `content`, which has just been read from the file, is not something that the run wrote there."""
    known = listed(path)
    if (
        known is not None
        and checksum_of(content.encode() if isinstance(content, str) else content) not in known
    ):
        raise damaged(path, path)


def read_text(path: Path, most: int = JSON_BYTES) -> str:
    """Returns a file's text, once it has been checked against its list. It may have at most `most` bytes."""
    try:
        text = read_limited(path, most)
    except UnicodeError:
        raise damaged(path, path, "is not text") from None
    check(path, text)
    return text


# A folder that other code fills, such as a run's data/


def write_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    """Has `fill` write to the folder, and lists what it then holds. In between it has no list."""
    with writing(folder):
        list_of(folder).unlink(missing_ok=True)
        fill(folder)
    write_text(list_of(folder), to_json(_checksums_in(folder), 2))


def renew_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    """Replaces the folder's files that `fill` writes, each atomically, since the run may have no other copy."""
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
    """Raises if a file in the folder's list is missing or does not match its checksum."""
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
