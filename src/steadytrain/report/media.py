"""The images and texts that a run has logged, with a classifier's confusion matrix and worst mistakes as tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from steadytrain.files.tables import cells_of
from steadytrain.loggers.metrics import all_media
from steadytrain.ranking.results import Result
from steadytrain.report.curves import evenly
from steadytrain.report.formats import Table
from steadytrain.report.page import Page, Picture, Shaded
from steadytrain.runs import checksums

_MEDIA_BYTES, _MEDIA_PER_TAG = 8 * 10**6, 20

_Frames = dict[int, Mapping[str, str]]  # by step, as media.jsonl has them


def add_media(page: Page, result: Result) -> None:
    """Adds each tag's images or texts, spread over the run. Those of the best step are among them, and are shown."""
    best, frames_by_tag = result.scored_step, _chosen(result)
    if (
        mistakes := frames_by_tag.get("val/mistakes", {}) | frames_by_tag.get("val/mistakes_step", {})
    ) and best in mistakes:
        _add_mistakes(page, result, mistakes[best])
    shown = {tag: frames for tag, frames in frames_by_tag.items() if not _are_our_mistakes(tag, frames)}
    if shown:
        page.text("Images and text", "h2")
    for tag, frames in shown.items():
        while len(str(frames)) > _MEDIA_BYTES / len(shown) and (
            spare := [step for step in frames if step != best][:-1]
        ):
            del frames[spare[0]]
        page.frames(tag, {step: _content(tag, frame) for step, frame in frames.items()}, best)


def _chosen(result: Result) -> dict[str, _Frames]:
    def logged() -> Iterator[tuple[str, int, Any]]:
        for record in all_media(result.folder):
            yield from (
                (tag, int(record["step"]), value)
                for tag, value in record["values"].items()
                if "edges" not in value
            )

    counts, seen = Counter(tag for tag, _, _ in logged()), Counter[str]()
    wanted = {tag: set(evenly(count, _MEDIA_PER_TAG)) for tag, count in counts.items()}
    chosen: dict[str, _Frames] = defaultdict(dict)
    for tag, step, value in logged():
        if seen[tag] in wanted[tag] or step == result.scored_step:
            chosen[tag][step] = value
        seen[tag] += 1
    return chosen


def _are_our_mistakes(tag: str, frames: _Frames) -> bool:
    is_named = re.fullmatch("val/mistakes(_step)?", tag) is not None
    return is_named and all(_table_in(frame, "sample") for frame in frames.values())


def _table_in(frame: Mapping[str, str], corner: str) -> list[list[str]] | None:
    """Returns the cells of a text that the classification task has written. A user's own under its tag has none."""
    rows = cells_of(str(frame.get("text")))
    return rows if rows[0][0] == corner and all(len(row) == len(rows[0]) for row in rows) else None


def _content(tag: str, frame: Mapping[str, str]) -> Picture | Table | str:
    if "png" in frame:
        return Picture(str(frame["png"]), tag)
    if (cells := _table_in(frame, "target \\ predicted")) and all(
        text.isdecimal() for row in cells[1:] for text in row[1:]
    ):
        return Table(
            cells[0],
            [[name, *_shaded(list(map(int, counts)), at)] for at, (name, *counts) in enumerate(cells[1:])],
        )
    if cells := _table_in(frame, "target") or _table_in(frame, "sample"):
        return Table(cells[0], cells[1:])
    return str(frame["text"])


def _shaded(counts: list[int], right: int) -> list[Shaded]:
    return [Shaded(count, count / max(1, sum(counts)), at == right) for at, count in enumerate(counts)]


def _add_mistakes(page: Page, result: Result, frame: Mapping[str, str]) -> None:
    if not (cells := _table_in(frame, "sample")):
        return
    header, *rows = cells
    page.text("Worst mistakes", "h2")
    if not rows:
        page.text(f"At step {result.scored_step:,}, every validation sample was classified rightly.")
        return
    page.text(
        f"The validation samples whose target the model found least likely, at step {result.scored_step:,}. Confidence is the probability of the predicted class."
    )
    path = result.folder.mistakes
    kept = checksums.read_json(path)["samples"] if path.exists() else {}
    inputs = [dict(kept.get(row[0], ())) for row in rows]
    names = list(dict.fromkeys(name for fields in inputs for name in fields))

    def cell(name: str, value: Mapping[str, str]) -> Picture | str:
        return Picture(str(value["png"]), name) if "png" in value else str(value.get("text", ""))

    lines = [
        [*row, *(cell(name, fields.get(name, {})) for name in names)]
        for row, fields in zip(rows, inputs, strict=True)
    ]
    notes = (
        []
        if all(inputs) or result.has_finished
        else ["The samples themselves are added when the run ends or pauses."]
    )
    page.table(Table([*header, *names], lines, notes), "mistakes")
