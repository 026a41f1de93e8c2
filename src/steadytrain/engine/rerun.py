"""Takes steps that a run has taken before, and holds all that comes of them against its record."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadytrain.contracts import RunFinished
from steadytrain.engine.final_test import run_test
from steadytrain.engine.requests import Outcome
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import DamagedError
from steadytrain.loggers.comparing import RecordCheck
from steadytrain.recorder.verdicts import Rollbacks
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import step_folders
from steadytrain.runs.storage import read_state
from steadytrain.tensors import differing_tensors

log = logging.getLogger(__name__)

_DIFFERS = Outcome("failed", "the rerun differs")


class Rerun:
    """The trainer's folder must be a scratch one. Every process calls each method, and the main one compares.

    It is told the run's rollbacks at the start. Steps before the skipped ones come out the same either way.
    """

    def __init__(self, trainer: Trainer, original: RunFolder, is_whole: bool) -> None:
        self._trainer, self._original, self._is_whole = trainer, original, is_whole
        self._processes = trainer.parallel.processes
        self._unchecked: dict[int, Path] = {}
        self.checkpoints_compared = 0

    def start(self, checkpoint: Path | None, resume: dict[str, Any]) -> None:
        """`resume` is run.json's entry, if the original was resumed from this state."""
        trainer, progress = self._trainer, self._trainer.progress
        if checkpoint:
            trainer.load(saved := read_state(checkpoint, lazily=True))
            # What is best may have depended on checkpoints that are not here.
            progress.best = resume.get("best", saved["shared"]["progress"]["best"])
            trainer.recorder.close_incident()
        trainer.recorder.rollbacks = self._rollbacks = self._processes.on_main(self._read_rollbacks)
        trainer.check()
        trainer.reopen()
        self.record = RecordCheck(self._original, copy.copy(progress).has_logged, self._is_whole)
        if self._processes.is_main:
            trainer.metrics_log = self.record
            self.record.on_difference = lambda: trainer.requests.queue.append(_DIFFERS)
        saved_steps = self._processes.on_main(lambda: step_folders(self._original.checkpoints))
        self._unchecked = {step: path for step, path in saved_steps.items() if step > progress.step}
        trainer.start_policies()
        self.record.optional = set(progress.scalars)

    def _read_rollbacks(self) -> Rollbacks:
        for path in reversed(step_folders(self._original.checkpoints).values()):
            try:
                return Rollbacks(**read_state(path, lazily=True)["shared"].get("ledger", {}))
            except DamagedError as error:
                log.warning("%s The rerun may not know of all the run's rollbacks.", error)
        return Rollbacks()

    def holds(self) -> bool:
        return not self._processes.any(self.record.difference is not None and self._processes.is_main)

    def run_to(self, step: int, validated: bool = True) -> None:
        """It stops at a difference. On the way it compares the weights of each checkpoint that the original has kept."""
        for stop in sorted({step, *(one for one in self._unchecked if one < step)}):
            if self.holds() and (outcome := self._run(stop, validated or stop < step)):
                reached = self._trainer.progress.step
                self.record.differ(reached + (outcome.status == "diverged"), _ended(outcome, "goes on"))
            if self.holds() and stop in self._unchecked:
                self._compare_weights(stop, self._unchecked.pop(stop))
        self.record.expect_no_more(self._trainer.progress.has_logged)

    def run_to_next_line(self, at_most: int) -> None:
        """A step that logged nothing is vouched for by the next that did."""
        record, step = self.record, self._trainer.progress.step
        following = self._processes.on_main(lambda: None if step in record.same_steps else record.next_step)
        if following is not None and following <= at_most:
            self.run_to(following, validated=following < at_most)

    def _run(self, until: int, validated: bool = True) -> Outcome | None:
        trainer = self._trainer
        while (outcome := trainer.run(until, validated)) and outcome.status == "interrupted":
            trainer.requests.pause = None  # the run's time limit is not the rerun's
        return outcome

    def _compare_weights(self, step: int, path: Path) -> None:
        try:
            saved = self._processes.on_main(path.exists) and read_state(path)["shared"]
        except DamagedError as error:
            self.record.differ(step, str(error))
            return
        if saved:  # or a live run has pruned it
            present = self._trainer.registry.state_dict()["shared"]
            names = [
                f"{label} of {name}"
                for part, label in (("model", "the value"), ("averages", "the average"))
                for name in differing_tensors(saved[part], present[part], both_only=part == "averages")
            ]
            self.checkpoints_compared += 1
            if names:
                self.record.differ(step, *(f"{name} is not that in the checkpoint" for name in names))

    def finish(self, record: dict[str, Any]) -> None:
        """From the run's last step, before its validation: that, the ending, and the final scores."""
        step, outcome = self._trainer.progress.step, None
        if self._is_whole or self._has_lines_left():
            outcome = self._run(step)
        if not outcome and self.holds() and self._has_ending():
            outcome = self._run(step + 1)
        self.record.expect_no_more(lambda line: self._is_whole or line["step"] <= step)
        if not (self._is_whole and self.holds()):
            return
        if not outcome or outcome.status != record["status"]:
            self.record.differ(step, _ended(outcome, f"has {record['status']}"))
        elif outcome.exit_code == 0:
            self._compare_scores(record)

    def _has_ending(self) -> bool:
        """Also if it was killed while it ended."""
        return self._is_whole or (self._trainer.at_limit() and self._has_lines_left())

    def _has_lines_left(self) -> bool:
        return self._processes.on_main(lambda: self.record.next_step is not None)

    def _compare_scores(self, record: dict[str, Any]) -> None:
        trainer, recorded = self._trainer, {tag: float(value) for tag, value in record["metrics"].items()}
        if any(tag.startswith("test/") for tag in recorded):
            theirs = replace(trainer.checkpoints, folder=self._original)
            evaluation = run_test(trainer, self._processes.on_main(theirs.choose_for_test))
            trainer.test_metrics = evaluation.metrics if evaluation else {}
        scores = trainer.final_metrics
        for values, best in (recorded, record["best"]), (scores, trainer.best):
            if trainer.best:  # or a watcher has chosen it
                values |= {
                    f"best/{key} in run.json": float((best or {}).get(key, "nan"))
                    for key in ("value", "step")
                }
        self.record.hold(trainer.progress.step, recorded, scores)

    def save(self) -> None:
        """Into the scratch folder, with the rollbacks that have begun by now."""
        trainer, every = self._trainer, self._rollbacks
        begun = sum(first <= trainer.progress.step for first, _ in every.rollbacks)
        trainer.recorder.rollbacks = Rollbacks(every.rollbacks[:begun], every.lr_factors[:begun])
        trainer.save_outside_fit()
        trainer.recorder.rollbacks = every

    def close(self) -> None:
        progress = self._trainer.progress
        self._trainer.dispatch.emit(
            "run_finished", RunFinished(progress.step, progress.latest_epoch, "paused"), {}
        )


def _ended(outcome: Outcome | None, recorded: str) -> str:
    rerun = f"has {outcome.status}" if outcome else "goes on"
    reason = f" ({outcome.reason})" if outcome and outcome.reason else ""
    return f"the rerun {rerun}{reason}, where the run {recorded}"
