"""media.jsonl, with one line for each moment at which images, text or histograms were logged."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadytrain.boundary.media import from_plain
from steadytrain.contracts import Line
from steadytrain.errors import UsageError
from steadytrain.limits import MEDIA_LINE_BYTES, LimitError


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Each has `axis`, `step`, `epoch`, `time`, and the plain `values`. A torn end is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(MEDIA_LINE_BYTES + 1), b""), 1):
            if len(text) > MEDIA_LINE_BYTES:
                raise LimitError(
                    f"{path}, line {number},", f"it is longer than {MEDIA_LINE_BYTES // 2**20} MB"
                )
            try:
                record = json.loads(text)
                yield {key: record[key] for key in ("axis", "step", "epoch", "time", "values")}
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                if text.endswith(b"\n") and file.read(1):
                    raise UsageError(
                        f"{path}, line {number} is damaged. Mend or delete that line."
                    ) from error


def line_of(record: dict[str, Any]) -> Line:
    return Line(record["axis"], record["step"], record["epoch"], from_plain(record["values"]))
