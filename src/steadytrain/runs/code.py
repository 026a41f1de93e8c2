"""RUN/code/: each version of the source that a run has had, in N/, with its listing in N.json."""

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
    """A Python file within the folder, and neither hidden nor in a folder that is."""
    return name.endswith(".py") and all(part and part[0] != "." for part in name.split("/"))


def does_the_same(one: bytes | None, other: bytes | None) -> bool:
    """Returns whether two versions of a file differ in nothing but comments, docstrings and layout."""
    with suppress(SyntaxError, ValueError):
        return one is not None and other is not None and _statements(one) == _statements(other)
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
    home: str  # where it lay
    left_out: str | None = None  # why there is no copy
    imported: bool = True  # or it is a part of this package that the run has not needed


@dataclass(frozen=True)
class KeptCode:
    """One version."""

    run: RunFolder
    number: int
    files: dict[str, Listed]  # by import path, as in my_project/models.py
    packages: dict[str, str]  # the installed versions

    @classmethod
    def read(cls, run: RunFolder, number: Any) -> "KeptCode":
        if number is None:
            raise UsageError(f"{run.path} has no code: it is from a release that kept none.")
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
        starts = run.record().starts
        return cls.read(run, starts[-1].code if starts else None)

    @property
    def path(self) -> Path:
        return self.run.code / str(self.number)

    @property
    def signature(self) -> str:
        """What the record of the user's own runs vouches for."""
        return f"code={hashlib.sha256(json.dumps(self._listing(), sort_keys=True).encode()).hexdigest()}"

    def _listing(self) -> dict[str, Any]:
        files = {name: vars(self.files[name]) for name in sorted(self.files)}
        return {"files": files, "packages": self.packages}

    def content(self, name: str) -> bytes | None:
        """None if there is no sound copy."""
        with suppress(OSError), (self.path / name).open("rb") as file:
            content = file.read(SOURCE_BYTES + 1)
            if hashlib.sha256(content).hexdigest() == self.files[name].sha256:
                return content
        return None

    def write(self, contents: Mapping[str, bytes]) -> None:
        """The listing comes last. The copies are not synced, which would take seconds; their checksums tell of a loss."""
        with writing(self.path):
            for folder in sorted({name.rpartition("/")[0] for name in contents}):
                (self.path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                (self.path / name).write_bytes(content)
        checksums.write_json(self.path.with_suffix(".json"), self._listing())


class _KeptFinder:
    """A kept module's `__file__` is its original's, since code finds its data from there."""

    def __init__(self, kept: KeptCode) -> None:
        self.kept_in = kept.path  # by this name, other releases' code knows that it is the kept one
        self._files = {
            one.module: (name, one.home)
            for name, one in kept.files.items()
            if one.module and not one.left_out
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
    """The folder of the kept code that this process runs."""
    return next(
        (path for one in sys.meta_path if isinstance(path := getattr(one, "kept_in", None), Path)), None
    )


def kept_script() -> Path | None:
    folder = code_in_use()
    return folder / SCRIPT if folder and (folder / SCRIPT).exists() else None


def check_usable(kept: KeptCode, trust: bool, flag: str) -> None:
    if not (trust or kept.run.owner.vouches_for(kept.signature)):
        raise UsageError(
            f"The code in {kept.path} is not known as your own, and using it would run it. "
            f"If you trust whoever made this run, add {flag}."
        )
    if damaged := [
        name for name, one in kept.files.items() if not one.left_out and kept.content(name) is None
    ]:
        raise UsageError(f"{kept.path / damaged[0]} is missing or does not match its checksum.")


def switch_to(kept: KeptCode) -> None:
    """Whatever is imported after this is the kept version, this package included: import the entry point again."""
    packages = {one.module.partition(".")[0] for one in kept.files.values() if one.module}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    logging.getLogger().handlers.clear()  # the kept code adds its own
    sys.meta_path.insert(0, _KeptFinder(kept))
    # For a loader's workers, if they are spawned. Nothing may be written into the run's folder.
    sys.path.insert(0, str(kept.path))
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
