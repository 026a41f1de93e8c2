"""Atomic and durable writes, strict JSON, checksums, and small questions about paths."""

import errno
import functools
import hashlib
import json
import logging
import math
import os
import re
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError, WriteError
from steadytrain.files.limits import JSON_BYTES, parse_json, read_limited

log = logging.getLogger(__name__)

# How file systems say that they cannot do a thing at all. 524 is Linux's own ENOTSUPP, which NFS lets out.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has already logged the same one."""
    log.warning("%s", message)


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turns an operating system error in the block into a `WriteError` that names the path and the cause."""
    try:
        yield
    except (UsageError, WriteError):
        raise
    except Exception as error:
        if not (cause := _system_error_behind(error)):
            raise
        raise WriteError(f"Cannot write {path}: {cause}") from error


def _system_error_behind(error: BaseException | None) -> str | None:
    """Returns the text of the operating system error that led to this error, if there is one.

    `torch.save` raises another error after the system's, and libraries in Rust only quote its number.
    """
    while error is not None:
        if isinstance(error, OSError):
            return error.strerror or str(error)
        if quoted := re.search(r"\(os error (\d+)\)", str(error)):
            return os.strerror(int(quoted[1]))
        error = error.__context__ if isinstance(error, RuntimeError) else None
    return None


def is_same_file(file: Path | int, other: Path | int) -> bool:
    """Returns whether two paths or descriptors lead to the same file. False if either is missing."""
    try:
        return os.path.samestat(os.stat(file), os.stat(other))
    except (OSError, ValueError):
        return False


def links_in(folder: Path, levels: int = 2) -> Iterator[Path]:
    """Yields the symbolic links in a folder, `levels` deep. A data folder may link to its files or classes."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry)
            if levels > 1 and entry.is_dir():
                yield from links_in(Path(entry), levels - 1)


def holds_anything(path: Path) -> bool:
    """Returns whether the path is a file, or a folder with a file somewhere in it."""
    return any(files for _, _, files in os.walk(path)) if path.is_dir() else os.path.lexists(path)


def sync(path: Path) -> None:
    """Flushes a file or a folder to disk. If the file system cannot sync folders, this only warns."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED or not path.is_dir():
            raise
        warn_once(
            "This file system cannot sync a folder, so a power cut may lose the newest checkpoint. "
            "A resume would then use the one before."
        )
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, last_check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yields a temporary path to write to, which is synced and renamed to `path` when the block ends.

    `last_check` is called right before the rename, and may raise to keep the old file.
    """
    temporary = path.with_name(f".partial-{os.getpid()}-{threading.get_native_id()}{path.suffix}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            sync(temporary)
            last_check()
            temporary.replace(path)
        finally:
            if temporary.exists():
                temporary.unlink()


def write_bytes(path: Path, content: bytes, last_check: Callable[[], None] = lambda: None) -> None:
    """Writes a file atomically, as `replacing` does."""
    with replacing(path, last_check) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str, last_check: Callable[[], None] = lambda: None) -> None:
    """Writes a UTF-8 file atomically, as `replacing` does."""
    write_bytes(path, text.encode(), last_check)


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns the value as strict JSON, in which a non-finite number becomes "nan", "inf" or "-inf"."""
    try:
        return json.dumps(value, allow_nan=False, indent=indent)
    except ValueError:
        return json.dumps(_spell_out(value), allow_nan=False, indent=indent)


def _spell_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any, last_check: Callable[[], None] = lambda: None) -> None:
    """Writes the value atomically, as strict and indented JSON."""
    write_text(path, to_json(value, indent=2) + "\n", last_check)


def read_json(path: Path, most: int = JSON_BYTES) -> Any:
    """Reads a JSON file. Raises `LimitError` if it has more than `most` bytes or is nested too deeply."""
    return parse_json(read_limited(path, most), path)


def sha256(path: Path) -> str:
    """Returns the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_installed(path: Any) -> bool:
    """Returns whether the file belongs to Python or to an installed package, and so is not the user's code."""
    parts = str(path).split(os.sep)
    return str(path).startswith(_STANDARD_LIBRARY) or "site-packages" in parts or "dist-packages" in parts
