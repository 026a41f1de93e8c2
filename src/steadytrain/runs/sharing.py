"""Lets the runs on one file system keep a single copy of each frozen tensor, by hard links.

Every run has the file under its own name, so no run depends on another: it can be copied, and any other can be deleted.
The space is free again when the last is gone. Wherever linking fails, a run simply keeps its own copy.
"""

import filecmp
import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from steadytrain.errors import WriteError
from steadytrain.files.io import replacing
from steadytrain.runs.ownership import state_folder


class Twins:
    """Finds, for the files of one frozen/ folder, the equal files of other runs.

    It looks in the runs beside this one, and in all that the user has made, which leave a symbolic link in a list.
    """

    def __init__(self, frozen: Path) -> None:
        listed, found = state_folder() / "frozen", set(frozen.parent.parent.glob(f"*/{frozen.name}"))
        with suppress(OSError):
            for entry in listed.iterdir():
                if entry.exists():
                    found.add(entry.readlink())
                else:
                    entry.unlink(missing_ok=True)
        with suppress(OSError):
            frozen.mkdir(exist_ok=True)
            listed.mkdir(parents=True, exist_ok=True)
            (listed / hashlib.sha256(bytes(frozen.absolute())).hexdigest()[:32]).symlink_to(frozen.absolute())
        self._folders = found

    def link(self, path: Path, has_its_bytes: Callable[[Path], bool]) -> bool:
        """Makes `path` a link to another run's file of that name, and returns whether it has.

        The lowest inode wins, so that runs which look at the same time all choose the same file.
        """
        by_inode: dict[int, Path] = {}
        for twin in (path, *(folder / path.name for folder in self._folders)):
            with suppress(OSError):
                found = twin.lstat()
                # Another user could still change a file of theirs.
                is_ours = stat.S_ISREG(found.st_mode) and found.st_uid == os.getuid()
                if is_ours and found.st_dev == path.parent.stat().st_dev:
                    by_inode.setdefault(found.st_ino, twin)
        for _, twin in sorted(by_inode.items()):
            if twin == path:
                break
            with suppress(OSError, WriteError):
                # The name is a checksum that finds damage, but a stranger's file could be made to match it.
                if has_its_bytes(twin):
                    with replacing(path) as temporary:
                        temporary.hardlink_to(twin)
                    return True
        return False

    def merge(self, path: Path) -> None:
        """Gives up a copy that a run which started at the same time has written too."""
        self.link(path, partial(filecmp.cmp, path, shallow=False))
