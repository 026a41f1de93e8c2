"""Compares a run with another, or with its own rerun: line by line, then the weights and the final scores."""

import copy
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Line, Values
from steadytrain.engine.lifecycle import finish_policies, reopen, start_policies
from steadytrain.engine.preflight import preflight
from steadytrain.engine.requests import Outcome
from steadytrain.engine.scoring import run_test
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import DamagedError
from steadytrain.loggers.media import read_records
from steadytrain.loggers.metrics import MEASURED, differing, read_metrics, tags_of
from steadytrain.recorder.verdicts import Rollbacks
from steadytrain.reproduce.locate.summaries import differing_weights, distance_of_numbers, summarise
from steadytrain.runs.best import naming_misfits
from steadytrain.runs.folder import RunFolder, step_folders
from steadytrain.runs.record import RunRecord, Start
from steadytrain.runs.storage import read_state
from steadytrain.tensors import differing_tensors, is_dense

log = logging.getLogger(__name__)

_DIFFERS = Outcome("failed", "the rerun differs")

_Line = dict[str, Any]  # of metrics.jsonl or media.jsonl


def take_up(trainer: Trainer, original: RunFolder, checkpoint: Path | None, resume: Start | None) -> None:
    """Brings a new trainer to where the original run stood at a checkpoint, or at its start.

    `resume` is given if the original was resumed from there. The caller then starts the policies.
    """
    if checkpoint:
        with naming_misfits(str(checkpoint)):
            trainer.checkpointer.load(saved := read_state(checkpoint, lazily=True))
        # What is best may have depended on checkpoints that are not here.
        trainer.progress.take_best(
            resume.best if resume and resume.knows_best else saved["shared"]["progress"]["best"]
        )
        trainer.recorder.close_incident()
    # All rollbacks are known from the start. The steps before the skipped ones come out the same either way.
    trainer.recorder.load_rollbacks(trainer.processes.on_main(lambda: _read_rollbacks(original)))
    preflight(trainer)
    reopen(trainer)


def _read_rollbacks(run: RunFolder) -> dict[str, Any]:
    for path in reversed(step_folders(run.checkpoints).values()):
        try:
            return read_state(path, lazily=True)["shared"].get("ledger") or vars(Rollbacks())
        except DamagedError as error:
            log.warning("%s The rerun may not know of all the run's rollbacks.", error)
    return vars(Rollbacks())


class Rerun:
    """Drives a trainer through a run's steps again, and compares what it logs and its weights with the original's.

    The trainer's folder must be a scratch one. Every process calls each method, and the main one compares.
    `is_whole` says that the original has ended, so that its logs and its ending must match to the last line.
    With `saves_its_own`, it saves a state wherever one of the original's has matched, since edited code may not be
    able to load the original's.
    """

    def __init__(self, trainer: Trainer, original: RunFolder, is_whole: bool, saves_its_own: bool) -> None:
        self._trainer, self._original, self._is_whole = trainer, original, is_whole
        self._processes, self._saves_its_own = trainer.processes, saves_its_own
        self._unchecked: dict[int, Path] = {}
        self._weights_checked_at: int | None = None
        self.checkpoints_compared = 0
        self.is_renamed = False  # The weights are the same, under other names or in other shapes.

    def start(self, checkpoint: Path | None, resume: Start | None) -> None:
        """Takes up the run as `take_up` does, and starts comparing."""
        trainer, progress = self._trainer, self._trainer.progress
        take_up(trainer, self._original, checkpoint, resume)
        self.record = RecordCheck(self._original, copy.copy(progress).has_logged, self._is_whole)
        if self._processes.is_main:
            trainer.metrics_log.listen(self.record.write)
            self.record.on_difference = lambda: trainer.requests.ask(_DIFFERS)
        saved_steps = self._processes.on_main(lambda: step_folders(self._original.checkpoints))
        self._unchecked = {step: path for step, path in saved_steps.items() if step > progress.step}
        start_policies(trainer)
        self.record.optional = set(progress.scalars)

    def holds(self) -> bool:
        """Returns whether no difference has been found so far."""
        return not self._processes.any(self.record.difference is not None and self._processes.is_main)

    def run_to(self, step: int, validated: bool = True) -> None:
        """Runs to the step or the first difference, and compares the weights of each kept checkpoint on the way."""
        for stop in sorted({step, *(saved_step for saved_step in self._unchecked if saved_step < step)}):
            if self.holds() and (outcome := self._trainer.run_through_pauses(stop, validated or stop < step)):
                reached = self._trainer.progress.step
                self.record.differ(reached + (outcome.status == "diverged"), _ended(outcome, "goes on"))
            if self.holds() and stop in self._unchecked:
                self._compare_weights(stop, self._unchecked.pop(stop))
                if self._saves_its_own and self.holds():
                    self.save()
        self.record.expect_no_more(self._trainer.progress.has_logged)

    def run_to_next_evidence(self, at_most: int) -> None:
        """If the present step has no line or checkpoint, runs on to the next that has, so that it is not unchecked."""
        record, step = self.record, self._trainer.progress.step
        is_checked, next_line = self._processes.on_main(lambda: (step in record.same_steps, record.next_step))
        following = min([*self._unchecked, at_most + 1 if next_line is None else next_line])
        if not (is_checked or step == self._weights_checked_at) and following <= at_most:
            self.run_to(following, validated=following < at_most)

    def _compare_weights(self, step: int, path: Path) -> None:
        try:
            saved = self._processes.on_main(path.exists) and read_state(path)["shared"]
        except DamagedError as error:
            self.record.differ(step, str(error))
            return
        if not saved:  # A live run has pruned it.
            return
        present = self._trainer.state.state_dict()["shared"]
        self.checkpoints_compared += 1
        self._weights_checked_at = step
        for part, label in ("model", "the value"), ("averages", "the average"):
            names = differing_tensors(saved[part], present[part], both_only=part == "averages")
            if part == "model" and (names or saved[part].keys() != present[part].keys()):
                names = differing_by_value(saved[part], present[part])
                self.is_renamed = not names
            if names and not self.is_renamed:
                self.record.differ(
                    step, *(f"{label} of {name} is not that in the checkpoint" for name in names)
                )

    def finish(self, record: RunRecord) -> None:
        """Compares the last validation, the ending and the final scores. Call it at the last step, unvalidated."""
        step, outcome = self._trainer.progress.step, None
        if self._is_whole or self._has_lines_left():
            outcome = self._trainer.run_through_pauses(step)
        if not outcome and self.holds() and self._has_ending():
            outcome = self._trainer.run_through_pauses(step + 1)
        self.record.expect_no_more(lambda line: self._is_whole or line["step"] <= step)
        if not (self._is_whole and self.holds()):
            return
        if not outcome or outcome.status != record.status:
            self.record.differ(step, _ended(outcome, f"has {record.status}"))
        elif outcome.exit_code == 0:
            self._compare_scores(record)

    def _has_ending(self) -> bool:
        """Returns whether the original has logged an ending, or a part of one before it was killed."""
        return self._is_whole or (self._trainer.at_limit() and self._has_lines_left())

    def _has_lines_left(self) -> bool:
        return self._processes.on_main(lambda: self.record.next_step is not None)

    def _compare_scores(self, record: RunRecord) -> None:
        trainer, recorded = self._trainer, dict(record.metrics)
        scores, found_best = trainer.progress.latest_metrics, trainer.checkpointer.best
        if any(tag.startswith("test/") for tag in recorded):
            theirs = replace(trainer.checkpoints, folder=self._original)
            chosen = self._processes.on_main(theirs.choose_for_test)
            if self.is_renamed:
                chosen = replace(chosen, path=trainer.checkpoints.folder.checkpoints / chosen.path.name)
            evaluation = run_test(trainer, chosen)
            scores |= evaluation.metrics if evaluation else {}
        for values, best in (recorded, record.best), (scores, found_best):
            if found_best:  # Otherwise a watcher has chosen the original's best.
                values["best/value in run.json"] = best["value"] if best else math.nan
                values["best/step in run.json"] = best["step"] if best else math.nan
        self.record.hold(trainer.progress.step, recorded, scores)

    def save(self) -> None:
        """Saves a checkpoint in the scratch folder, with only those rollbacks that have begun by this step."""
        trainer, all_rollbacks = self._trainer, copy.copy(self._trainer.recorder.rollbacks)
        begun = sum(first <= trainer.progress.step for first, _ in all_rollbacks.rollbacks)
        trainer.recorder.load_rollbacks(
            vars(Rollbacks(all_rollbacks.rollbacks[:begun], all_rollbacks.lr_factors[:begun]))
        )
        trainer.checkpointer.save_now()
        trainer.recorder.load_rollbacks(vars(all_rollbacks))

    def close(self) -> None:
        """Tells the policies that the run has paused, so that they release what they hold."""
        finish_policies(self._trainer, "paused")


def differing_by_value(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns the tensors that differ between two `state_dict`s, however the layers have been renamed or fused."""
    if old.keys() == new.keys() and not differing_tensors(old, new):  # which is much quicker
        return []
    ours, theirs = (
        {name: summarise(value) for name, value in state.items() if is_dense(value)} for state in (old, new)
    )
    return list(differing_weights(ours, theirs))


def _ended(outcome: Outcome | None, recorded: str) -> str:
    rerun = f"has {outcome.status}" if outcome else "goes on"
    reason = f" ({outcome.reason})" if outcome and outcome.reason else ""
    return f"the rerun {rerun}{reason}, where the run {recorded}"


class Difference(NamedTuple):
    """The first step at which two runs differ, with a line of text for each thing that differs there."""

    step: int
    what: list[str]
    last_same: int | None = None  # the latest step before it at which values were compared
    first: tuple[str, float] | None = None  # the first tag that differs, and by how much, if it is a number


def shown(value: Any) -> str:
    """Returns a logged value as text for a message, with all its digits."""
    return "nothing" if value is None else "other media" if isinstance(value, Mapping) else repr(float(value))


def _first(tags: list[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[str, float]:
    before, now = old[tags[0]], new.get(tags[0])
    are_numbers = isinstance(before, int | float) and isinstance(now, int | float)
    return tags[0], distance_of_numbers(before, now) if are_numbers else 1.0  # type: ignore[arg-type]


def values_of(line: _Line) -> dict[str, Any]:
    """Returns the values by tag in a line of metrics.jsonl or media.jsonl."""
    return line["values"] if isinstance(line.get("values"), dict) else tags_of(line)


def first_difference(folder: RunFolder, other: RunFolder) -> tuple[Difference | None, int | None]:
    """Returns the first difference in what both runs logged at the same steps, and the last step compared."""
    last_same, theirs = None, _by_step(other)
    at, their_values = next(theirs, (None, {}))
    for step, values in _by_step(folder):
        while at is not None and at < step:
            at, their_values = next(theirs, (None, {}))
        shared = {tag: value for tag, value in values.items() if tag in their_values} if at == step else {}
        if tags := differing(shared, their_values):
            what = [f"{tag}: {shown(values[tag])} and {shown(their_values[tag])}" for tag in tags]
            return Difference(step, what, last_same, _first(tags, values, their_values)), step
        last_same = step if shared else last_same
    return None, last_same


def _by_step(folder: RunFolder) -> Iterator[tuple[int, dict[str, float]]]:
    step, values = -1, dict[str, float]()
    for line in read_metrics(folder.metrics):
        if line["step"] != step and values:
            yield step, values
            values = {}
        step, values = line["step"], values | tags_of(line)
    if values:
        yield step, values


class RecordCheck:
    """Listens to a rerun's log, and compares each line with the next line of the original's logs."""

    def __init__(self, record: RunFolder, is_past: Callable[[_Line], bool], is_whole: bool) -> None:
        """`is_past` picks out the lines from before the rerun. Unless `is_whole`, the logs may end anywhere."""
        self._files_ahead = [
            _Ahead(line for line in read(path) if not is_past(line))
            for path, read in ((record.metrics, read_metrics), (record.media, read_records))
        ]
        self._is_whole = is_whole
        self.ignored: tuple[str, ...] = MEASURED
        self.optional: set[str] = set()  # tags that only a start or a resume logs
        self.difference: Difference | None = None
        self.on_difference: Callable[[], None] = lambda: None
        # If this is set, it gets what the rerun logs beyond the record, and a further line is no difference.
        self.on_addition: Callable[[Line], None] | None = None
        self._latest: dict[str, Any] = {}  # of the training values that were such additions
        self.compared = 0  # how many values were the same
        self.same_steps: deque[int] = deque(maxlen=2)  # the latest at which values were the same

    @property
    def next_step(self) -> int | None:
        """The step of the first line that has not been compared, or None if there is none left."""
        return min((ahead.line["step"] for ahead in self._files_ahead if ahead.line), default=None)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        """Compares a line that the rerun logs with the original's next line."""
        if self.difference or not (self._is_whole or self._files_ahead[0].line or self.on_addition):
            return
        for ahead, part in zip(self._files_ahead, apart(values), strict=True):
            line, is_media = ahead.line, ahead is self._files_ahead[1]
            recorded = values_of(line) if line and (line["step"], line["axis"]) == (step, axis) else {}
            # An older release logged no media, and new tags are free.
            is_new = (is_media or self.on_addition) and not recorded.keys() & part.keys()
            if part and not (is_new and (not line or line["step"] >= step)):
                # An optimizer that had no turn in a logged step is shown there with its latest.
                carried = {tag: self._latest[tag] for tag in recorded.keys() & self._latest.keys()}
                self._compare(ahead, (step, axis, epoch), to_plain(part) if is_media else carried | part)
            added = {tag: value for tag, value in part.items() if tag not in recorded}
            if added and self.on_addition and not self.difference:
                self.on_addition(Line(axis, step, epoch, added))
                self._latest |= {tag: value for tag, value in added.items() if tag.startswith("train/")}

    def _compare(self, ahead: "_Ahead", place: tuple[int, str, int], values: Mapping[str, Any]) -> None:
        line, (step, axis, _) = ahead.line, place
        if line and line["step"] < step:
            self._miss(line)
        elif not line or (line["step"], line["axis"], line["epoch"]) != place:
            self.differ(step, f"the rerun logs a line for this {axis}, which the record lacks")
        else:
            recorded = {
                tag: value
                for tag, value in values_of(line).items()
                if tag in values or tag not in self.optional
            }
            self.hold(step, recorded, values)
            ahead.advance()

    def hold(self, step: int, recorded: Mapping[str, Any], rerun: Mapping[str, Any]) -> None:
        """Compares recorded values with the rerun's, and notes either the difference or how many were the same."""
        if tags := differing(recorded, rerun, self.ignored):
            told = (f"{tag}: recorded {shown(recorded[tag])}, rerun {shown(rerun.get(tag))}" for tag in tags)
            self.differ(step, *told, first=_first(tags, recorded, rerun))
        elif not self.difference:
            self.compared += sum(not tag.startswith(self.ignored) for tag in recorded)
            if step not in self.same_steps:
                self.same_steps.append(step)

    def expect_no_more(self, is_due: Callable[[_Line], bool]) -> None:
        """Notes a difference if the original has a line left that `is_due` says the rerun should have logged."""
        for ahead in self._files_ahead:
            if ahead.line and is_due(ahead.line):
                self._miss(ahead.line)

    def _miss(self, line: _Line) -> None:
        self.differ(
            line["step"], f"the record has a line for this {line['axis']}, which the rerun does not log"
        )

    def differ(self, step: int, *what: str, first: tuple[str, float] | None = None) -> None:
        """Notes a difference and calls `on_difference`, unless an earlier one has been noted."""
        if self.difference is None:
            last_same = max((same for same in self.same_steps if same < step), default=None)
            self.difference = Difference(step, list(what), last_same, first)
            self.on_difference()


class _Ahead:
    """A file's lines, with the next one in view."""

    def __init__(self, lines: Iterator[_Line]) -> None:
        self._lines = lines
        self.advance()

    def advance(self) -> None:
        self.line = next(self._lines, None)
