"""Reads, writes and imports the source code that a run has kept. Version N is in code/N/, listed in code/N.json."""

import ast
import hashlib
import json
import logging
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files.io import writing
from steadytrain.files.limits import SOURCE_BYTES
from steadytrain.runs import checksums
from steadytrain.runs.folder import RunFolder

SCRIPT = "src/train.py"  # the name of the script that built the run, whatever it was called


def is_safe_name(name: str) -> bool:
    """Returns whether a listed name is that of a Python file within the folder, with no hidden part in its path."""
    return name.endswith(".py") and all(part and part[0] != "." for part in name.split("/"))


def does_the_same(source: bytes | None, other: bytes | None) -> bool:
    """Returns whether two versions of a file differ in nothing but comments, docstrings and layout."""
    with suppress(SyntaxError, ValueError):
        return source is not None and other is not None and _statements(source) == _statements(other)
    return False


def _statements(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            del node.body[0]
    return ast.dump(tree)


@dataclass(frozen=True)
class Listed:
    """A source file, as a listing describes it."""

    sha256: str
    module: str | None  # None for a script
    home: str  # the original's path
    left_out: str | None = None  # why there is no copy
    imported: bool = True  # False for a part of this package that the run has not needed


@dataclass(frozen=True)
class KeptCode:
    """One version of a run's source code, with the versions of the packages that were installed."""

    run: RunFolder
    number: int
    files: dict[str, Listed]  # by import path, as in my_project/models.py
    packages: dict[str, str]  # the installed versions

    @classmethod
    def read(cls, run: RunFolder, number: Any) -> "KeptCode":
        """Reads the listing of a version. `number` is a start's `code`; None raises, as that start kept no code."""
        if number is None:
            raise UsageError(
                f"{run.path} has no code: it never began to train, or is from a release that kept none."
            )
        try:
            listing = checksums.read_json(run.code / f"{int(number)}.json")
            files = {name: Listed(**entry) for name, entry in listing["files"].items()}
            if not all(map(is_safe_name, files)):
                raise ValueError
            return cls(run, int(number), files, dict(listing["packages"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{run.code / str(number)}.json, the listing of the code, is missing or damaged."
            ) from error

    @classmethod
    def latest(cls, run: RunFolder) -> "KeptCode":
        """Reads the version with which the run last started."""
        starts = run.record().starts
        return cls.read(run, starts[-1].code if starts else None)

    @classmethod
    def of_checkpoint(cls, run: RunFolder, which: str | None) -> "KeptCode":
        """Reads the version that trained a numbered step. "best" and "last" go with the latest, which has scored them."""
        if not (which and which.isdecimal()):
            return cls.latest(run)
        before = [start for start in run.record().starts if start.step < max(int(which), 1)]
        return cls.read(run, before[-1].code if before else None)

    @property
    def path(self) -> Path:
        """The folder that holds the copies."""
        return self.run.code / str(self.number)

    @property
    def signature(self) -> str:
        """A digest of the listing, by which `Ownership` vouches for this version as the user's own."""
        return f"code={hashlib.sha256(json.dumps(self._listing(), sort_keys=True).encode()).hexdigest()}"

    def _listing(self) -> dict[str, Any]:
        files = {name: vars(self.files[name]) for name in sorted(self.files)}
        return {"files": files, "packages": self.packages}

    def content(self, name: str) -> bytes | None:
        """Returns the kept copy of a file, or None if it is missing or does not match its checksum."""
        with suppress(OSError), (self.path / name).open("rb") as file:
            content = file.read(SOURCE_BYTES + 1)
            if hashlib.sha256(content).hexdigest() == self.files[name].sha256:
                return content
        return None

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Writes the copies, and then the listing."""
        # The copies are not synced, which would take seconds. Their checksums show any loss.
        with writing(self.path):
            for folder in sorted({name.rpartition("/")[0] for name in contents}):
                (self.path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                (self.path / name).write_bytes(content)
        checksums.write_json(self.path.with_suffix(".json"), self._listing())


class _KeptFinder:
    """Imports modules from kept code. `__file__` stays the original's, since code finds its data from there."""

    def __init__(self, kept: KeptCode) -> None:
        self.kept_in = kept.path  # `code_in_use` of every release looks for this name.
        self._files = {
            file.module: (name, file.home)
            for name, file in kept.files.items()
            if file.module and not file.left_out
        }
        self._packages = {
            module.rsplit(".", cut)[0] for module in self._files for cut in range(1, module.count(".") + 1)
        }

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if module not in self._files and module not in self._packages:
            return None
        present = PathFinder.find_spec(module, self._outside(path or sys.path))
        if module in self._files:
            name, home = self._files[module]
            # The project may have moved since, and today's package may have no such module.
            top = PathFinder.find_spec(module.partition(".")[0], self._outside(sys.path))
            if present and present.origin:
                home = present.origin
            elif top and top.origin and "/" in name:
                home = str(Path(top.origin).parents[1] / name)
            loader = SourceFileLoader(module, str(self.kept_in / name))
            spec = spec_from_file_location(module, home, loader=loader)
            folders = [os.path.dirname(home)] if name.endswith("/__init__.py") else None
        else:  # a folder without __init__.py, or one whose own is not kept
            spec = present if present and present.origin else ModuleSpec(module, None)
            folders = list(present.submodule_search_locations or ()) if present else []
        if spec and folders is not None:
            spec.submodule_search_locations = [str(self.kept_in.joinpath(*module.split("."))), *folders]
        return spec

    def _outside(self, folders: Any) -> list[str]:
        return [folder for folder in folders if not Path(folder).is_relative_to(self.kept_in)]


def code_in_use() -> Path | None:
    """Returns the folder of the kept code that this process runs, or None if it runs the project's present code."""
    return next(
        (path for finder in sys.meta_path if isinstance(path := getattr(finder, "kept_in", None), Path)), None
    )


def kept_script() -> Path | None:
    """Returns the kept training script, if this process runs kept code that has one."""
    folder = code_in_use()
    return folder / SCRIPT if folder and (folder / SCRIPT).exists() else None


def check_usable(kept: KeptCode, trust: bool, flag: str) -> None:
    """Raises unless the kept code is undamaged, and is trusted or the user's own. The error suggests `flag`."""
    if not (trust or kept.run.owner.vouches_for(kept.signature)):
        raise UsageError(
            f"The code in {kept.path} is not known as your own, and using it would run it. "
            f"If you trust whoever made this run, add {flag}."
        )
    if damaged := [
        name for name, file in kept.files.items() if not file.left_out and kept.content(name) is None
    ]:
        raise UsageError(f"{kept.path / damaged[0]} is missing or does not match its checksum.")


def switch_to(kept: KeptCode) -> None:
    """Makes later imports use the kept code, this package included. The caller must import its entry point again."""
    packages = {file.module.partition(".")[0] for file in kept.files.values() if file.module}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    logging.getLogger().handlers.clear()  # the kept code adds its own
    sys.meta_path.insert(0, _KeptFinder(kept))
    # For a loader's workers, if they are spawned. Nothing may be written into the run's folder.
    sys.path.insert(0, str(kept.path))
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
