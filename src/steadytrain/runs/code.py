"""RUN/code/: each version of the source that a run has had, in N/, with its listing in N.json."""

import ast
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files import writing
from steadytrain.limits import SOURCE_BYTES
from steadytrain.runs import checksums
from steadytrain.runs.folder import RunFolder, starts_in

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
        starts = starts_in(run.record())
        return cls.read(run, starts[-1].get("code") if starts else None)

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
