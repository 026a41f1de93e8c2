"""The one way in which a tool writes to a path that the user has named."""

import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import BinaryIO

from steadytrain.config.paths import named_sources
from steadytrain.errors import UsageError
from steadytrain.files.io import is_same_file, links_in, replacing, writing
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode
from steadytrain.runs.folder import SWEEP_NAMES
from steadytrain.runs.ownership import is_own_output, note_own_output


class Destination:
    """An output path that is known not to overwrite the command's inputs, its runs' sources, or any run's files.

    The constructor checks that, and also protects the files of sweeps, so call it before doing the work.
    """

    def __init__(self, path: Path | str, runs: Iterable[RunFolder], inputs: Iterable[Path] = ()) -> None:
        self._given, self._path = Path(path), Path(os.path.realpath(path))
        # A link on the way may lead out of a protected folder as well as into one.
        self._spellings = {Path(os.path.abspath(path)), self._path}
        self._is_among_sources = False
        runs = list(runs)
        self._refuse_own_files(runs)
        sources = dict.fromkeys(inputs, "the input")
        for run in runs:
            sources |= dict(_sources_of(run, with_patterns=self._path.is_file()))
        for source, role in sources.items():
            self._refuse_source(source, role)

    def _refuse_own_files(self, runs: list[RunFolder]) -> None:
        above = [RunFolder(folder) for path in self._spellings for folder in path.parents]
        owners: dict[Path, Iterable[str]] = {run.path: RunFolder.NAMES for run in runs}
        owners |= {folder.path: RunFolder.NAMES for folder in above if folder.holds_run()}
        owners |= {folder.path: SWEEP_NAMES for folder in above if folder.holds_sweep()}
        for owner, names in owners.items():
            if any(self._lies_in(owner / name) for name in names):
                raise self._refusal(f"is among the files that {owner} keeps for itself")

    def _refuse_source(self, source: Path, role: str) -> None:
        if not source.is_dir():
            if self._path.is_file() and is_same_file(source, self._path):
                raise self._refusal(f"is {role}")
        elif self._lies_in(source) or (self._path.is_file() and any(map(self._lies_in, links_in(source)))):
            self._is_among_sources = True
            if self._path.is_file() and self._path.stat().st_size and not is_own_output(self._path):
                raise self._refusal(f"is in {source}, which is {role}")

    def _lies_in(self, place: Path) -> bool:
        places = {Path(os.path.abspath(place)), Path(os.path.realpath(place))}
        return any(path.is_relative_to(spelling) for path in self._spellings for spelling in places)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._given} {reason}. Nothing was written. Choose another path.")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yields a file that appears only once it is whole, following links. A pipe or device is written directly."""
        with writing(self._given):
            if self._is_stream():
                with self._given.open("ab") as file:
                    yield file
                return
            with replacing(self._path) as temporary, temporary.open("wb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, temporary)
                yield file
        if self._is_among_sources:
            note_own_output(self._path)

    def _is_stream(self) -> bool:
        """Returns whether the path is a pipe or a device, or is standard output, which the shell holds open."""
        with suppress(FileNotFoundError):
            return not stat.S_ISREG(self._given.stat().st_mode) or is_same_file(self._given, 1)
        return False

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Yields a temporary path, and then moves it to the destination, which must be absent or an empty folder."""
        with writing(self._given):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self._path.parent) as scratch:
                yield Path(scratch, self._path.name)
                Path(scratch, self._path.name).replace(self._path)


def _sources_of(run: RunFolder, with_patterns: bool) -> Iterator[tuple[Path, str]]:
    """Yields each file or folder that the run was made from, with words for what it is."""
    starts, settings = run.record().starts, run.settings()
    named = [(path, f"the {key} of {run.path}") for key, path in named_sources(settings)]
    if starts:
        with suppress(UsageError):  # A missing or damaged listing is for those who need the code to report.
            named += [
                (Path(file.home), f"code of {run.path}") for file in KeptCode.latest(run).files.values()
            ]
    # A relative path meant one file where the run trained, and may mean another here.
    folders = {"", *(start.working_folder or "" for start in starts)}
    trained_in = os.path.abspath(settings.get("run_dir") or run.path)
    for (path, role), folder in product(named, folders):
        # The project may have been moved or copied as a whole, with the run and its sources in it.
        from_run = os.path.relpath(folder / path, trained_in)
        for base, place in (folder, str(path)), (str(run.path), from_run):
            matches = [place] if os.path.exists(Path(base, place)) else []
            if with_patterns and not matches:
                matches = glob.glob(place, root_dir=base or None, recursive=True)
            yield from ((Path(base, match), role) for match in matches)
