"""The table of a comparison: a row for each setting, with the mean and deviation of each tag over its repeats."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import stdev
from typing import Any

from steadytrain.errors import UsageError, suggest
from steadytrain.ranking.intervals import CONFIDENCE, Difference
from steadytrain.ranking.leaderboard import Leaderboard, some_of
from steadytrain.ranking.results import Result
from steadytrain.ranking.rows import Row
from steadytrain.report.comparison import Comparison
from steadytrain.report.differences import differing, short_name
from steadytrain.report.formats import Figure, Table, with_deviation, with_interval
from steadytrain.runs.folder import REPEAT_KEYS
from steadytrain.runs.settings import EARLIER, spelt

_HELD_OUT = re.compile(r"(val|val_[^/]+|test)/")
_NAMED = 5  # the most settings that a note lists


@dataclass
class _Cell:
    """One tag of one setting."""

    mean: float
    deviation: float | None
    is_best: bool = False
    difference: Difference = field(default_factory=Difference)


@dataclass
class _Line:
    """One setting. It has a cell for each tag that all of its counted repeats have."""

    row: Row
    board: Leaderboard
    cells: dict[str, _Cell]
    is_baseline: bool = False


class ScoreTable:
    """The numbers of the table. `for_people` rounds them, and `for_programs` gives all their digits."""

    def __init__(self, comparison: Comparison, tags: Sequence[str], best_first: bool = False) -> None:
        self._comparison, self._tags, self._compared = comparison, list(dict.fromkeys(tags)), list[str]()
        self._lines, self._reference = list[_Line](), ""
        for board in comparison.boards:
            rows = board.best_first if best_first else sorted(board.best_first, key=self._place)
            lines = [_Line(row, board, dict(self._cells(row))) for row in rows]
            self._mark_best(lines)
            self._lines += lines

    def _place(self, row: Row) -> list[tuple[Any, ...]]:
        """Orders the rows by their settings, with numbers by their size."""
        texts = (text or "" for text in self._comparison.cells_of(row.jobs[0]).values())
        return [(0, number) if (number := _number(text)) is not None else (1, text) for text in texts]

    def _cells(self, row: Row) -> Iterator[tuple[str, _Cell]]:
        for tag in self._tags:
            # A mean over some of the repeats would not compare with the row's other cells.
            values = list(row.values(tag).values())
            if len(values) == len(row.repeats) > 0 and len(_definitions(tag, row.repeats)) < 2:
                has_deviation = len(values) > 1 and all(map(math.isfinite, values))
                yield tag, _Cell(sum(values) / len(values), stdev(values) if has_deviation else None)

    def _mark_best(self, lines: Sequence[_Line]) -> None:
        """Only the rows that rank first compete: those that have come furthest, and have lost no repeat."""
        scored = [line for line in lines if line.row.repeats]
        standing = min((line.row.standing for line in scored), default=None)
        for tag in (tag for tag in self._tags if sum(tag in line.cells for line in scored) > 1):
            cells = [
                line.cells[tag] for line in scored if line.row.standing == standing and tag in line.cells
            ]
            modes = {job.mode_of(tag) for line in scored for job in line.row.repeats if tag in job.scores}
            means = [cell.mean for cell in cells if math.isfinite(cell.mean)]
            if means and modes in ({"min"}, {"max"}):
                best = (min if modes == {"min"} else max)(means)
                for cell in cells:
                    cell.is_best = cell.mean == best

    # Differences

    def compare_with(self, baseline: Sequence[str]) -> None:
        """Adds each tag's difference from the setting that these KEY=VALUE words name, within each board."""
        self._compared, self._reference = self._tags, "the baseline"
        matches = [line for line in self._lines if all(self._has(line.row, word) for word in baseline)]
        if not matches:
            options = [self._comparison.label_of(line.row.jobs[0]) for line in self._lines]
            raise UsageError(
                f"--baseline: no setting has {' '.join(baseline)}. {suggest(' '.join(baseline), options)}"
            )
        # A run that had other values at first is seldom meant, and can be named by `earlier`.
        matches = [line for line in matches if EARLIER not in line.row.jobs[0].settings] or matches
        for base in matches:
            self._refuse_ambiguous(baseline, [line for line in matches if line.board is base.board])
            if not base.row.repeats:
                raise UsageError(f"--baseline: no run of {' '.join(baseline)} has a result.")
            base.is_baseline = True
            for line in (line for line in self._lines if line.board is base.board and line is not base):
                for tag, cell in line.cells.items():
                    # The baseline was named beforehand, so no allowance is made for a lucky winner.
                    cell.difference = line.row.minus(base.row, 2, tag)

    def compare_with_winners(self) -> None:
        """Adds the leaderboards' own differences, which are in the ranking metric and from the winner."""
        self._reference = "the winner"
        for line in self._lines:
            for row, difference in zip(line.board.rows[1:], line.board.differences, strict=True):
                if row is line.row and (tag := line.board.metric) in line.cells:
                    line.cells[tag].difference, self._compared = difference, [*self._compared, tag]

    def _has(self, row: Row, word: str) -> bool:
        key, has_value, wanted = word.lstrip("+").partition("=")
        if not has_value:
            raise UsageError(f"--baseline takes KEY=VALUE, as in --baseline optimizer.lr=0.1, not {word}.")
        if key in REPEAT_KEYS:
            raise UsageError(
                f"--baseline names a setting, and {key} only chooses one of a setting's repeats."
            )
        job = row.jobs[0]
        found = [
            self._comparison.cells_of(job).get(key),
            job.settings.get(key),
            *([spelt(job.values[key])] if key in job.values else []),
        ]
        if kind := job.values.get(f"{key}._target_"):
            names = (kind.rpartition(".")[2], short_name(key, kind))
            wanted_kind = wanted.casefold() in map(str.casefold, names)
            if wanted_kind and not (self._comparison.is_one_sweep and key in job.settings):
                return True
        texts = [text for text in found if text is not None] or ["null"]
        return any(_is_same(text, wanted) for text in texts)

    def _refuse_ambiguous(self, baseline: Sequence[str], matches: Sequence[_Line]) -> None:
        if matches[1:]:
            settings = [line.row.jobs[0].settings for line in matches]
            words = [*baseline, *(f"{key}={settings[0].get(key, 'null')}" for key in differing(settings))]
            raise UsageError(
                f"--baseline: {len(matches)} settings have {' '.join(baseline)}. Name one, as in:\n  "
                + " ".join(f"--baseline {shlex.quote(word)}" for word in words)
            )

    # Output

    def _counts(self) -> dict[str, list[Any]]:
        """Returns the columns that say what each row's numbers are of. Only `count` is always there."""
        rows = [line.row for line in self._lines]
        columns: dict[str, list[Any]] = {
            "count": [len(row.repeats) for row in rows],
            "lost": [row.lost for row in rows],
            "up_to_step": [row.step for row in rows],
        }
        return {name: cells for name, cells in columns.items() if name == "count" or any(cells)}

    def for_programs(self) -> list[list[Any]]:
        """Returns a header and the rows, with a column for every key that differs, and for each number."""
        counts, keys = self._counts(), differing(self._comparison.spelt_out.values())
        keys = list(dict.fromkeys([*self._comparison.keys, *keys]))
        header = [*keys, *counts]
        for tag in self._tags:
            ends = ("difference", "ci_low", "ci_high", "pairs") if tag in self._compared else ()
            header += [tag, f"{tag}/std", *(f"{tag}/{end}" for end in ends)]
        rows = []
        for at, line in enumerate(self._lines):
            own = self._comparison.cells_of(line.row.jobs[0]) | self._comparison.spelt_out[line.row.jobs[0]]
            row: list[Any] = [*(own.get(key) for key in keys), *(cells[at] for cells in counts.values())]
            for tag in self._tags:
                cell = line.cells.get(tag)
                row += [cell.mean, cell.deviation] if cell else [None] * 2
                if tag in self._compared:
                    row += cell.difference if cell and cell.difference.pairs else [None] * 4
            rows.append(row)
        return [header, *rows]

    def for_people(self) -> Table:
        """Returns the table with a cell for each mean and deviation, and for each difference and interval."""
        counts, keys = self._counts(), self._comparison.keys
        header = [*keys, *(name.replace("_", " ") for name in counts)]
        for tag in self._tags:
            header += [tag, *([f"Δ {tag}"] if tag in self._compared else [])]
        rows = []
        for at, line in enumerate(self._lines):
            row: list[Any] = list(self._comparison.cells_of(line.row.jobs[0]).values())
            row += [cells[at] for cells in counts.values()]
            for tag in self._tags:
                cell = line.cells.get(tag)
                row.append(
                    cell and Figure(with_deviation(cell.mean, cell.deviation), cell.is_best, cell.mean)
                )
                if tag in self._compared:
                    difference = cell and Figure(with_interval(cell.difference), value=cell.difference.mean)
                    row.append("baseline" if line.is_baseline else difference)
            rows.append(row)
        breaks = [at for at in range(1, len(rows)) if self._lines[at].board is not self._lines[at - 1].board]
        return Table(header, rows, [self._legend(), *self.cautions()], breaks)

    def _legend(self) -> str:
        counted = [job for line in self._lines for job in line.row.repeats]
        metrics = " or ".join(dict.fromkeys(job.criterion.metric for job in counted if job.best_so_far))
        steps = [f"step of the best {metrics}"] if metrics else []
        if not all(job.best_so_far for job in counted):
            steps.append("last step if it has no best" if metrics else "last step")
        has_repeats = any(line.row.repeats[1:] for line in self._lines)
        told = "Mean ± standard deviation over the repeats," if has_repeats else "Scores"
        told += f" at each run's {', or its '.join(steps)}." if steps else " are missing."
        if self._compared:
            is_paired = any(cell.difference.pairs > 1 for line in self._lines for cell in line.cells.values())
            told += f" Δ is the difference from {self._reference} in the same repeats"
            told += f", with its {CONFIDENCE:.0%} interval." if is_paired else "; one gives no interval."
        return told

    def cautions(self) -> list[str]:
        """Returns what a reader must know of the numbers: which runs they leave out, and which do not compare."""
        notes = [
            *self._comparison.notes,
            *(note for board in self._comparison.boards for note in board.cautions()),
        ]
        if any(line.row.step is not None for line in self._lines):
            notes.append("A row with a step is unfinished, and has its best scores up to that step.")
            if self._compared:
                notes.append("Δ compares two rows at the last step that both have reached.")
        for tag in (tag for tag in self._tags if len(_definitions(tag, self._comparison.results)) > 1):
            notes.append(f"Caution: the runs define {tag} in different ways. A row that mixes them is blank.")
        names_by_note = defaultdict(list)
        for line in self._lines:
            for note, name in self._cautions_about(line):
                names_by_note[note].append(name)
        notes += [f"{note}: {some_of(names, _NAMED)}." for note, names in names_by_note.items()]
        return list(dict.fromkeys(notes))

    def _cautions_about(self, line: _Line) -> Iterator[tuple[str, str]]:
        """Yields each caution that applies to a row, with the name of the setting or the run that it is about."""
        row, label = line.row, self._comparison.label_of(line.row.jobs[0])
        counted = {job.repeat for job in row.repeats}
        board = [other for other in self._lines if other.board is line.board]
        for job in (job for job in row.jobs if not job.config or job.repeat not in counted):
            is_changed = job.changes and not job.has_broken_off
            why = "no score since it changed its settings" if is_changed else job.status
            yield "Not counted", f"{self._comparison.name_of(job)} ({why})"
        # A finished row should have what the others have, and an unfinished one what any of its own repeats has.
        peers = board if row.step is None else [line]
        lacking = (tag for tag in self._tags if len(row.values(tag)) < len(counted))
        if blank := " or ".join(tag for tag in lacking if any(peer.row.values(tag) for peer in peers)):
            yield f"Blank, since a run has no {blank} for the weights that gave its score", label
        shows_test = any(tag.startswith("test/") for tag in line.cells)
        if shows_test and any(job.was_tested_elsewhere for job in row.repeats):
            yield "Tested on the last weights, not the best", label
        if any(counted - {job.repeat for job in other.row.repeats} for other in board if other.is_baseline):
            yield "Δ is over fewer repeats, since the baseline lacks some of these seeds or folds", label


def _definitions(tag: str, results: Iterable[Result]) -> set[str]:
    """Returns the checksums of the definitions by which these runs have computed a metric of the user's."""
    entries = (result.own_metrics.get(tag.partition("/")[2]) for result in results if tag in result.scores)
    return {entry["definition"] for entry in entries if entry}


def held_out_tags(comparison: Comparison) -> list[str]:
    """Returns the ranking metrics, and then all other tags of validation and of the test that any run has."""
    ranking = [board.metric for board in comparison.boards if board.rows]
    tags = (tag for result in comparison.results for tag in result.scores if _HELD_OUT.match(tag))
    return list(dict.fromkeys([*ranking, *sorted(tags, key=lambda tag: tag.startswith("test/"))]))


def usual_tags(comparison: Comparison) -> list[str]:
    """Returns the tags that a table shows unasked: the ranking metric and the user's own, in validation and test."""
    names = [board.metric.partition("/")[2].replace("_step", "") for board in comparison.boards]
    names += [name for result in comparison.results for name in result.own_metrics]
    known = held_out_tags(comparison)
    tags = [tag for name in names for tag in known if tag.partition("/")[2] == name]
    by_step = {board.metric.replace("_step", "") for board in comparison.boards if "_step" in board.metric}
    ranking = [board.metric for board in comparison.boards if board.rows]
    return list(dict.fromkeys([*ranking, *(tag for tag in tags if tag not in by_step)])) or ["train/loss"]


def check_tags(tags: Sequence[str], results: Sequence[Result]) -> None:
    """Refuses a tag that no run has at the step of its score."""
    known = {tag for result in results for tag in result.scores}
    known |= {result.criterion.metric for result in results if result.pauses}
    for tag in (tag for tag in tags if tag not in known):
        way = " To add it, run `steadytrain evaluate` on the same folder." if _HELD_OUT.match(tag) else ""
        raise UsageError(
            f"--metric: no run has {tag} in the validation that gave its score. {suggest(tag, known)}{way}"
        )


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def _is_same(text: str, wanted: str) -> bool:
    """Returns whether two spellings mean one value, as 1e-3 and 0.001 do."""
    plain, other = (re.sub(r"""[\s'"]""", "", value).casefold() for value in (text, wanted))
    return plain == other or (_number(plain) is not None and _number(plain) == _number(other))
