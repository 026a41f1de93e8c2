"""The cache of prepared data. An entry is whole or absent, however many jobs start together."""

import hashlib
import json
import logging
import math
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadytrain.files.io import read_json, sync, write_json, writing
from steadytrain.files.locks import Lock

log = logging.getLogger(__name__)

# Raise this with any change that gives other tokens for the same text and settings.
_VERSION = 1


def cache_root() -> Path:
    """Returns the cache's folder: $STEADYTRAIN_CACHE, or else steadytrain/ in the user's cache folder."""
    if chosen := os.environ.get("STEADYTRAIN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steadytrain"


def entry_for(key: Any, kind: str = "tokens") -> Path:
    """Returns the folder for a key, whether or not it has been built. The key must be JSON-serialisable."""
    digest = hashlib.sha256(json.dumps([_VERSION, key], sort_keys=True).encode()).hexdigest()
    return cache_root() / kind / digest[:32]


def cached(key: Any, build: Callable[[Path], None], kind: str = "tokens", doing: str = "Tokenising") -> Path:
    """Returns the folder for `key`, which `build` fills first if it is missing or damaged.

    The key must cover both content and settings. One job builds while the others wait. `doing` opens the log's line.
    """
    entry = entry_for(key, kind)
    if _is_sound(entry):
        return entry
    lock = Lock(entry.with_suffix(".lock"))
    lock.acquire(patience=math.inf)
    partial = entry.with_suffix(".partial")
    try:
        if not _is_sound(entry):  # another job may have built it during the wait
            log.info("%s into %s", doing, entry)
            for stale in (entry, partial):
                shutil.rmtree(stale, ignore_errors=True)
            with writing(entry):
                partial.mkdir()
                build(partial)
                for path in partial.iterdir():
                    sync(path)
                write_json(partial / "crc.json", {path.name: _crc(path) for path in partial.iterdir()})
                partial.rename(entry)
        return entry
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _is_sound(entry: Path) -> bool:
    try:
        return all(_crc(entry / name) == value for name, value in read_json(entry / "crc.json").items())
    except (OSError, ValueError):
        return False
