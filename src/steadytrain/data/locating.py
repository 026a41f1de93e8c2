"""Finds each split's files in a folder, by their usual names or by those in `data.files`."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError, suggest
from steadytrain.files.io import sha256

log = logging.getLogger(__name__)

SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"valid", "val", "validation", "dev"},
    "test": {"test", "testing"},
}


def existing(path: Path | str | None, expected: str, key: str = "data.path") -> Path:
    """Returns the path that the setting `key` gives. Raises `UsageError` if it is unset or does not exist."""
    if path is None:
        raise UsageError(f"{key} is missing: give {expected}.")
    found = Path(path).expanduser()
    if not found.exists():
        siblings = [entry.name for entry in found.parent.iterdir()] if found.parent.is_dir() else []
        raise UsageError(f"{key}: {found} does not exist. {suggest(found.name, siblings)}")
    return found


def name_parts(path: Path) -> list[str]:
    """Returns the runs of letters in a file's name, in lower case: "train" and "txt" for Train_01.txt."""
    return re.findall(r"[^\W\d_]+", path.name.lower())


def visible_files(folder: Path) -> list[Path]:
    """Returns the files directly in a folder, sorted, without those whose names start with a dot."""
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def listed(names: Any) -> list[str]:
    """Returns a setting that takes no name, one name or several as a list of strings."""
    return [] if names is None else list(map(str, names if isinstance(names, list) else [names]))


def chosen_names(files: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """Returns the names that `data.files` gives, by split, and refuses an unknown split."""
    chosen = {}
    for split, names in (files or {}).items():
        if split not in SPLIT_WORDS:
            raise UsageError(f"Unknown key data.files.{split}. {suggest(str(split), SPLIT_WORDS)}")
        if names is not None:
            chosen[split] = listed(names)
    return chosen


def named_outright(
    path: Path | str | None, files: Mapping[str, Any] | None, expected: str
) -> dict[str, list[Path]]:
    """Returns each split's files, if `data.path` or `data.files.train` is the training file; or {} for a folder."""
    chosen = chosen_names(files)
    given = None if path is None and "train" in chosen else existing(path, expected)
    if given and given.is_dir():
        return {}
    if given and "train" in chosen:
        raise UsageError("data.path is the training file, so data.files.train would have no effect.")
    folder = given.parent if given else Path()
    named = {
        split: [
            existing(str(folder / Path(name).expanduser()), "", f"data.files.{split}")
            for name in chosen[split]
        ]
        for split in SPLIT_WORDS
        if split in chosen
    }
    return ({"train": [given]} if given else {}) | named


def candidates(
    folder: Path, accepts: Callable[[Path], bool] = bool, files: Mapping[str, Any] | None = None
) -> dict[str, list[Path]]:
    """Returns the files in a folder that may belong to each split. A split without any is left out.

    A name in `files` is a path from the folder, or a part of some files' names. Other splits go by `SPLIT_WORDS`.
    """
    present, found = list(filter(accepts, visible_files(folder))), {}
    chosen = chosen_names(files)
    for split, names in chosen.items():
        found[split] = [path for name in names for path in _named(folder, name, present, accepts)]
        if not found[split]:
            raise UsageError(
                f"data.files.{split}: {folder} has no such file. {suggest(names[0], (path.name for path in present))}"
            )
    taken = {path for paths in found.values() for path in paths}
    for split, words in SPLIT_WORDS.items():
        matches = [path for path in present if words & set(name_parts(path)) and path not in taken]
        if split not in chosen and matches:
            found[split] = matches
    everything = [path for paths in found.values() for path in paths]
    if twice := [path for path in everything if everything.count(path) > 1]:
        raise UsageError(f"{twice[0]} is named for two splits. Rename it, or name each one's in data.files.")
    return {split: found[split] for split in SPLIT_WORDS if split in found}


def _named(folder: Path, name: str, present: list[Path], accepts: Callable[[Path], bool]) -> list[Path]:
    if (path := folder / Path(name).expanduser()).is_file():
        return [path] if accepts(path) else []
    return [path for path in present if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", path.name)]


def find_splits(
    folder: Path,
    example: str,
    accepts: Callable[[Path], bool] = bool,
    files: Mapping[str, Any] | None = None,
    warn: bool = True,
) -> dict[str, Path]:
    """Returns one file for each split; train and valid must be there. `example` is a name with {} for the split."""
    if not folder.is_dir():
        raise UsageError(
            f"data.path: {folder} must be a folder with files such as {example.format('train')}."
        )
    found = candidates(folder, accepts, files)
    for split in SPLIT_WORDS:
        if len(paths := found.get(split, [])) > 1:
            problem = f"{folder} has several {split} files: {', '.join(path.name for path in paths)}."
            if split != "test" or "test" in chosen_names(files):
                raise UsageError(f"{problem} Choose one with data.files.{split}=NAME.")
            if warn:
                log.warning("%s None is tested, unless you choose one with data.files.test=NAME.", problem)
            del found[split]
        elif not paths and split != "test":
            raise UsageError(f"{folder} has no {split} file, such as {example.format(split)}.")
    return {split: paths[0] for split, paths in found.items()}


def file_checksums(files: Mapping[str, Path]) -> dict[str, str]:
    """Returns the SHA-256 of each file, under the same keys. An unreadable file is a `UsageError`."""
    try:
        return {name: sha256(path) for name, path in files.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
