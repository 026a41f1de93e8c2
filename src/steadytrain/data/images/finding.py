"""Finds the images in a folder of classes, and reads each once to check that it is not damaged."""

import hashlib
import logging
import os
import re
import statistics
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from steadytrain.data.cache import cached
from steadytrain.data.images.pictures import ENDINGS, WHITE, read_image, white_of
from steadytrain.data.locating import SPLIT_WORDS, file_checksums, name_parts
from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, write_json

log = logging.getLogger(__name__)

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_CHECKED_SIDE = 64


def class_key(name: str) -> str:
    """Returns a name in Unicode's composed form, so that it is the same on every file system."""
    return unicodedata.normalize("NFC", name)


def in_natural_order(name: str) -> list[str | int]:
    """Returns a sort key that compares the numbers in names by value, so that "2" comes before "10"."""
    return [
        int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]{1,18})", class_key(name)))
    ]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted((name for name in os.listdir(folder) if not _is_hidden(name)), key=in_natural_order)
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from error
    return [folder / name for name in names]


def images_under(folder: Path, others: list[Path], above: tuple[Path, ...] = ()) -> list[Path]:
    """Returns the images at any depth under a folder, in natural order, and adds other files to `others`."""
    found = []
    for path in _entries(folder) if folder.resolve() not in above else ():  # a link may lead back up
        if path.is_dir():
            found += images_under(path, others, (*above, folder.resolve()))
        else:
            (found if path.suffix.lower() in ENDINGS else others).append(path)
    return found


def warn_of(others: Sequence[Path]) -> None:
    """Logs a warning about files that were skipped because they are not images, if there are any."""
    if others:
        log.warning(
            "Data: %d files are passed over, such as %s. Images end in %s.",
            len(others),
            others[0],
            " ".join(ENDINGS),
        )


def find_images(root: Path) -> dict[str, dict[str, list[Path]]]:
    """Returns the image files by split and class. Without folders for the splits, all are in "train"."""
    if not root.is_dir():
        raise UsageError(f"data.path: {root} must be a folder, with one subfolder of images for each class.")
    found, others = dict[str, dict[str, list[Path]]](), list[Path]()
    for split, folder in _split_folders(root).items():
        entries = _entries(folder)
        loose = [path for path in entries if not path.is_dir() and path.suffix.lower() in ENDINGS]
        classes = {class_key(path.name): images_under(path, others) for path in entries if path.is_dir()}
        is_unsorted = sum(map(bool, classes.values())) < 2
        if split == "test" and is_unsorted and classes.keys().isdisjoint(found["train"]):
            log.warning(
                "Data: %s has no classes, so it is not tested. `steadytrain predict` takes it.", folder
            )
            continue
        if loose:
            raise UsageError(
                f"{loose[0]} is in no class. Put the images in one subfolder of {folder} for each class."
            )
        for name in [name for name, paths in classes.items() if not paths]:
            log.warning("Data: %s has no images, so it is no class.", folder / name)
            del classes[name]
        if not classes:
            raise UsageError(f"{folder} has no images. It needs one subfolder of them for each class.")
        found[split] = classes
    warn_of(others)
    return found


def _split_folders(root: Path) -> dict[str, Path]:
    """Returns each split's folder. A `train` that holds only images is a class, as beside `bus` and `car`."""
    folders = [path for path in _entries(root) if path.is_dir()]
    named = {split: _named_for(words, folders) for split, words in SPLIT_WORDS.items()}
    if not (named["train"] and _has_subfolders(named["train"][0])):
        if named["train"] and (named["valid"] or named["test"]):
            raise UsageError(f"{named['train'][0]} needs one subfolder of images for each class.")
        return {"train": root}
    if not (named["valid"] or named["test"] or named["train"][0].name.lower() in SPLIT_WORDS["train"]):
        return {"train": root}  # a class such as `freight_train`
    for split, paths in named.items():
        if len(paths) > 1:
            raise UsageError(
                f"{root} has two {split} folders, {paths[0].name} and {paths[1].name}. Rename one."
            )
    if unused := [folder.name for folder in folders if not any(folder in paths for paths in named.values())]:
        log.warning("Data: %s in %s is no split, and is passed over.", ", ".join(unused), root)
    return {split: paths[0] for split, paths in named.items() if paths}


def _named_for(words: set[str], folders: list[Path]) -> list[Path]:
    """Returns the folders with a split's exact name, such as `train`; or else any like `train_set` with classes."""
    exact = [folder for folder in folders if folder.name.lower() in words]
    return exact or [
        folder for folder in folders if words & set(name_parts(folder)) and _has_subfolders(folder)
    ]


def _has_subfolders(folder: Path) -> bool:
    return any(path.is_dir() for path in _entries(folder))


class Checked(NamedTuple):
    """What reading every image has shown."""

    checksums: dict[str, str]  # by split
    side: int  # the median of the training images' longer sides, up to 64
    contents: list[str]  # each training image's checksum
    white: int  # the value that stands for white in the 16-bit files


def check_images(root: Path, splits: Mapping[str, Sequence[Path]]) -> Checked:
    """Reads every image once, and raises `UsageError` if any is damaged. The result is cached.

    A damaged image must show now: taking it out in mid-run would change the data.
    """

    def read_all(folder: Path) -> None:
        sides, problems, white = {}, [], 0
        for path in (path for paths in splits.values() for path in paths):
            try:
                sides[path] = min(_CHECKED_SIDE, max(read_image(path, _CHECKED_SIDE).size))
                white = max(white, white_of(path))
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError(
                "\n".join(problems[:20] + [f"And {len(problems) - 20} more."] * (len(problems) > 20))
            )
        checksums, of_files = {}, {}
        for split, paths in splits.items():
            named = file_checksums({class_key(str(path.relative_to(root))): path for path in paths})
            of_files[split] = [named[class_key(str(path.relative_to(root)))][:16] for path in paths]
            checksums[split] = hashlib.sha256(ascii(named).encode()).hexdigest()
        side = statistics.median_low(map(sides.__getitem__, splits["train"]))
        write_json(folder / "checked.json", [checksums, side, of_files["train"], white or WHITE])

    listed = [list(map(str, paths)) for paths in splits.values()]
    stats = (os.stat(path) for paths in listed for path in paths if os.path.exists(path))
    key = "with the longer side and the white", listed, [(stat.st_size, stat.st_ctime_ns) for stat in stats]
    return Checked(*read_json(cached(key, read_all, "images", "Checking the images") / "checked.json"))
