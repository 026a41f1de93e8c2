"""Reads a file that a run appends to, one JSON value a line."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.limits import LimitError

_DAMAGE = (ValueError, LookupError, AttributeError, TypeError, RecursionError, OverflowError)


def read_json_lines(
    path: Path, line_bytes: int, convert: Callable[[Any], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A torn end is left out. Any other line that `convert` fails on is refused."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(line_bytes + 1), b""), 1):
            if len(text) > line_bytes:
                raise LimitError(f"{path}, line {number},", f"it is longer than {line_bytes // 2**20} MB")
            try:
                line = convert(json.loads(text))
            except _DAMAGE as error:
                if text.endswith(b"\n") and file.read(1):
                    raise UsageError(
                        f"{path}, line {number} is damaged. Mend or delete that line."
                    ) from error
                return
            yield line
