"""Finds each split's file in a folder, by its usual names."""

import re
from collections.abc import Callable
from pathlib import Path

from steadytrain.errors import UsageError, suggest

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"valid", "val", "validation", "dev"},
    "test": {"test", "testing"},
}


def existing(path: str | None, expected: str) -> Path:
    if path is None:
        raise UsageError(f"data.path is missing: give {expected}.")
    found = Path(path).expanduser()
    if not found.exists():
        siblings = [entry.name for entry in found.parent.iterdir()] if found.parent.is_dir() else []
        raise UsageError(f"data.path: {found} does not exist. {suggest(found.name, siblings)}")
    return found


def name_parts(path: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+", path.name.lower())


def find_splits(folder: Path, example: str, accepts: Callable[[Path], bool] = bool) -> dict[str, Path]:
    """Train and valid must be there; test may be. `example` is a file name with {} for the split."""
    if not folder.is_dir():
        raise UsageError(
            f"data.path: {folder} must be a folder with files such as {example.format('train')}."
        )
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    found: dict[str, Path] = {}
    for split, words in _SPLIT_WORDS.items():
        matches = [path for path in files if words & set(name_parts(path)) and accepts(path)]
        if len(matches) > 1:
            names = ", ".join(path.name for path in matches)
            raise UsageError(f"{folder} has several {split} files: {names}. Leave one of them there.")
        if matches and matches[0] in found.values():
            raise UsageError(
                f"{matches[0]} is named for two splits. Rename it, as in {example.format(split)}."
            )
        if matches:
            found[split] = matches[0]
        elif split != "test":
            raise UsageError(f"{folder} has no {split} file, such as {example.format(split)}.")
    return found
