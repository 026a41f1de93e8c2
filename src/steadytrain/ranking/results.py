"""`Result`, the one place that says what a run has scored with the settings that it has now."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from steadytrain.contracts.metrics import known_mode
from steadytrain.contracts.settings import USUAL_HELD_OUT_SHARE, Mode
from steadytrain.files.trees import leaves
from steadytrain.loggers.curves import read_curves
from steadytrain.runs import RunFolder, migrate
from steadytrain.runs.best import Criterion
from steadytrain.runs.catalog import read_rescored, read_score
from steadytrain.runs.evaluated import Evaluated, described, read_evaluated
from steadytrain.runs.folder import REPEAT_KEYS
from steadytrain.runs.record import FINISHED, Best, RunRecord
from steadytrain.runs.settings import Change, changes_of


class Repeat(NamedTuple):
    """A run's values for `REPEAT_KEYS`."""

    split_seed: str
    fold: str
    seed: str


@dataclass(eq=False)
class Result:
    """A run and its scores. None of them is from before the run last changed how it trains."""

    folder: RunFolder
    record: RunRecord
    settings: dict[str, str] = field(default_factory=dict)  # what tells it from the runs beside it, by key

    # What the run is

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's saved config. It is empty for a sweep's job that has not begun."""
        return self.folder.settings() if self.folder.config.exists() else {}

    @cached_property
    def values(self) -> dict[str, Any]:
        """The config's values, by dotted key."""
        is_whole = isinstance(self.config.get("trainer"), dict)
        return dict(leaves(migrate.upgraded_config(self.config) if is_whole else self.config))

    @cached_property
    def repeat(self) -> Repeat:
        """Which repeat the run is. The config tells, since `seed=0` equals no override. A null split_seed is 0."""
        return Repeat(*(str(self.values.get(key) or 0) for key in REPEAT_KEYS))

    @property
    def held_out_share(self) -> float:
        """The share of the data that validates one repeat."""
        data = self.config["data"]
        return 1 / data["folds"] if data.get("folds") else data.get("valid_fraction") or USUAL_HELD_OUT_SHARE

    @property
    def criterion(self) -> Criterion:
        """The metric and mode by which the run chooses its best checkpoint."""
        return Criterion.of(self.config)

    def mode_of(self, tag: str) -> Mode | None:
        """Returns "min" or "max" for the direction in which a tag is better, or None if that is not known."""
        if tag.partition("/")[2] == self.criterion.metric.partition("/")[2]:
            return "min" if self.criterion.mode == "min" else "max"
        declared: Any = {name: entry["mode"] for name, entry in self.own_metrics.items() if entry.get("mode")}
        return known_mode(tag, self.record.metric_modes | declared)

    @property
    def own_metrics(self) -> dict[str, Any]:
        """The `mode` and `definition` of each of the config's `metrics`, and of those that `evaluate` has added."""
        return described(self.config.get("metrics") or {}) | self._evaluated.metrics

    def command(self, default_threads: int) -> str | None:
        """Returns a command that trains the run anew, if one is known."""
        return None

    # Where it stands

    @property
    def status(self) -> str:
        """The status in run.json. A run that is recorded as running, but that no process holds, was "killed"."""
        status = self.record.status or "not started"
        return "killed" if status == "running" and not self.folder.lock.is_held() else status

    @property
    def has_finished(self) -> bool:
        """Whether the run has completed, or has been stopped early."""
        return self.record.status in FINISHED

    @property
    def has_broken_off(self) -> bool:
        """Whether the run has failed or diverged."""
        return self.record.status in ("failed", "diverged")

    def had_finished_by(self, step: int | None) -> bool:
        """Returns whether the run finished at or before this step, or with None at any step."""
        return self.has_finished and (step is None or self.record.step <= step)

    def is_lost(self, step: int | None) -> bool:
        """Returns whether the run failed or diverged before it had a score at this step."""
        return self.has_broken_off and self.score(step) is None

    @property
    def dropped_at(self) -> int | None:
        """The step after which halving took the run no further, if it did."""
        return None

    @cached_property
    def changes(self) -> list[Change]:
        """The resumes after which the run trained otherwise, those of a branch's parent included."""
        has_any = any(resume.changes for resume in self.record.resumes)
        return changes_of(self.record, self.values) if has_any else []

    @property
    def changed_at(self) -> int:
        """The last step that was taken with other settings, or 0."""
        return self.changes[-1].step if self.changes else 0

    # What it has scored

    @cached_property
    def best(self) -> Best | None:
        """The best score since `changed_at`. That of run.json, by which checkpoints are kept, may be older."""
        best = self.record.best
        return self.best_up_to(self.record.step) if best and 0 < best["step"] <= self.changed_at else best

    def best_up_to(self, last: int) -> Best | None:
        """Returns the best logged score after `changed_at`, up to this step."""
        best = None
        for step, scores in sorted(self._validations.items()):
            if self.changed_at < step <= last:
                best = self.criterion.best_with(best, scores, step)
        return best

    @cached_property
    def pauses(self) -> dict[int, float]:
        """By step, the best score up to each step at which the unfinished run can be compared with others."""
        is_on_its_way = self.record.status not in (None, "outdated", *FINISHED) and not self.has_broken_off
        step, best = self.record.step, self.best and self.best["value"]
        score = self.at_sweeps_pauses.get(step, best) if step > self.changed_at else None
        return {step: score} if is_on_its_way and score is not None else {}

    @property
    def at_sweeps_pauses(self) -> dict[int, float]:
        """By step, the score that a sweep took wherever it paused the run."""
        scores = self.record.scores
        if self.changes and migrate.paused_with_inherited_scores(self.record.origins):
            return {step: best["value"] for step in scores if (best := self.best_up_to(step))}
        return {step: score for step, score in scores.items() if score is not None}

    def score(self, step: int | None = None) -> float | None:
        """Returns the best score up to a pause, or with None to the end. A run that ended sooner keeps its score."""
        if step is not None and step in self.pauses:
            return self.pauses[step]
        return self.best["value"] if self.best and self.had_finished_by(step) else None

    @property
    def best_so_far(self) -> Best | None:
        """The best score up to where the run stands. It may be of a sweep's validation there, which is not logged."""
        paused = self.pauses.get(self.record.step)
        if paused is None or (self.best and self.best["value"] == paused):
            return self.best
        return {"metric": self.criterion.metric, "value": paused, "step": self.record.step}

    @property
    def scored_step(self) -> int | None:
        """The step of `scores`: the best, or the last for a finished run that has no best."""
        if self.best_so_far:
            return self.best_so_far["step"]
        return self.record.step if self.has_finished and self.record.step > self.changed_at else None

    @cached_property
    def scores(self) -> dict[str, float]:
        """By tag, all that was logged or evaluated at `scored_step`, and the test's scores."""
        if (step := self.scored_step) is None:
            return {}
        best, kept = self.best_so_far, self._of_checkpoints.get(step, {})
        # run.json repeats the validations of the kept checkpoints, which spares reading the log.
        logged = kept if best and best["metric"] in kept else self._validations.get(step, {})
        logged = {
            tag: value for tag, value in logged.items() if not tag.startswith("best/")
        }  # of the whole past
        ranked = {best["metric"]: best["value"]} if best else {}
        return self._tested | self._evaluated.scores | logged | ranked

    @property
    def was_tested_elsewhere(self) -> bool:
        """Whether the test's scores are of other weights than the rest, as they are with `checkpoint.keep_best=0`."""
        is_standing = bool(self._tested) and "test/loss" not in self._evaluated.scores
        return is_standing and self.record.tested_step != self.scored_step

    @property
    def _tested(self) -> dict[str, float]:
        """The scores of the run's own test, unless that took weights from before the change."""
        if (self.record.tested_step or 0) <= self.changed_at:
            return {}
        return {tag: value for tag, value in self.record.metrics.items() if tag.startswith("test/")}

    @cached_property
    def _evaluated(self) -> Evaluated:
        step = self.scored_step
        return Evaluated({}, {}) if step is None else read_evaluated(self.folder, step)

    @property
    def _of_checkpoints(self) -> dict[int, dict[str, float]]:
        return {entry["step"]: _as_floats(entry["metrics"]) for entry in self.record.checkpoints}

    @cached_property
    def watched(self) -> dict[int, dict[str, float]]:
        """By step, the scores that `steadytrain watch` has given the run's checkpoints."""
        found: dict[int, dict[str, float]] = defaultdict(dict)
        for score in filter(None, map(read_score, sorted(self.folder.watch.glob("*/step_*.json")))):
            found[score["step"]] |= _as_floats(score["metrics"])
        return {step: found[step] for step in sorted(found) if step <= self.record.step}

    @cached_property
    def _validations(self) -> dict[int, dict[str, float]]:
        """By step, the values of each epoch's end and each validation, without those that new code has withdrawn."""
        found: dict[int, dict[str, float]] = defaultdict(dict)
        for step, scores in self.watched.items():
            found[step] |= scores
        curves = read_curves(self.folder)
        marking = [curves[tag].steps for tag in ("train/loss", "val/loss_step") if tag in curves]
        for tag, curve in curves.items():
            for steps in marking:
                for step, value in zip(*curve.where(np.isin(curve.steps, steps)), strict=True):
                    found[int(step)][tag] = float(value)
        withdrawn = read_rescored(self.folder)["step"]
        standing = {step: scores for step, scores in found.items() if step > withdrawn}
        return self._of_checkpoints | standing


def _as_floats(values: dict[str, Any]) -> dict[str, float]:
    """JSON has no NaN or infinity, so the files have those as text."""
    return {tag: float(value) for tag, value in values.items()}
