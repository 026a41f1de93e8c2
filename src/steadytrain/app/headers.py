"""Finds a `# @package` line that Hydra would pass over in silence."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

_HEAD_BYTES = 2**14
# Hydra stops looking at the first line that is neither blank nor such a directive.
_DIRECTIVE = re.compile(r"\s*(#\s*@.*)?")
_PACKAGE = re.compile(r"\s*#\s*@package\s+(\S+)\s*")


def check_headers(folder: Path, chosen: Collection[str]) -> None:
    """Refuses the files that the command has chosen, as group/name. Another may be reached from one, so it warns."""
    named = {folder / f"{name.removesuffix('.yaml')}.yaml" for name in chosen}
    for path in sorted({*named, *folder.glob("*/*.yaml")}):
        if fault := _fault_of(path, ".".join(path.parent.parts[len(folder.parts) :])):
            if path in named:
                raise UsageError(fault)
            log.warning("%s", fault)


def _fault_of(path: Path, default_package: str) -> str | None:
    lines = []
    with suppress(OSError, ValueError):  # Hydra reports that
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                lines = file.read(_HEAD_BYTES).splitlines()
    for at, line in enumerate(lines):
        if found := _PACKAGE.fullmatch(line.removeprefix("\ufeff")):
            is_default = found[1] in ("_group_", default_package)
            if is_default or all(map(_DIRECTIVE.fullmatch, lines[: at + 1])):
                return None
            obstacle = "a comment or other text" if at else "a byte order mark"
            return (
                f"{path}, line {at + 1}: Hydra ignores '{found[0].strip()}', because {obstacle} comes before it. "
                "Make it the very start of the file."
            )
    return None
