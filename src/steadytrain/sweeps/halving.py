"""Successive halving: all settings run to a step, the best go on to a later one, and so on until the last finishes.

It keeps no state. Its choices follow from the scores that the jobs have recorded, so the same command makes them again.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.ranking.results import Result
from steadytrain.ranking.rows import Row, common_criterion, ranked
from steadytrain.sweeps.folder import SweepFolder, has_passed

log = logging.getLogger(__name__)

Setting = Sequence[Path]  # the folders of its repeats


def survivors(settings: int, keep: Fraction) -> list[int]:
    """Returns how many settings are left after each round but the last."""
    left = []
    while settings > 1:
        left.append(settings := max(1, min(settings - 1, round(settings * keep))))
    return left


def pauses(first: Fraction, keep: Fraction, rounds: int) -> list[int]:
    """Returns the step at which each round ends: `first`, and then each time 1/`keep` times as late."""
    return [math.ceil(first / keep**index) for index in range(rounds)]


@dataclass
class Rounds:
    """Runs the rounds of successive halving: decides which settings go on, and marks the others as dropped."""

    sweep: SweepFolder
    # Brings jobs to a step, or with None to their end. It raises if one is neither there nor lost.
    advance: Callable[[Sequence[Path], int | None], object]

    def run(self, settings: Sequence[Setting], steps: Sequence[int], places: Sequence[int]) -> None:
        """Keeps the best `places[i]` settings after `steps[i]`, and runs those that are left to their end."""
        going, reserve = list(settings), list[Setting]()
        for step, free in zip(steps, places, strict=True):
            ahead, ranking = self._round(going, reserve, step)
            # A setting that has finished costs nothing more, so it takes no place.
            taking = [
                index
                for index, row in enumerate(ranking)
                if not all(job.had_finished_by(step) for job in row.jobs)
            ]
            count = taking[free - 1] + 1 if taking[free:] else len(ranking)
            going = [*ahead, *map(_folders, ranking[:count])]
            reserve[:0] = map(_folders, ranking[count:])
            for job in (job for row in ranking[count:] for job in row.jobs):
                self.sweep.drop(job.folder.path, step)
        self._round(going, reserve, None)

    def _round(
        self, going: list[Setting], reserve: list[Setting], step: int | None
    ) -> tuple[list[Setting], list[Row]]:
        """Runs the settings to the step. Returns those that are already past it, and the others' ranking."""
        while going:
            goal = "the end" if step is None else f"step {step}"
            log.info(
                "Halving: %d %s to %s.", len(going), "settings go" if going[1:] else "setting goes", goal
            )
            self.advance(list(chain(*going)), step)
            repeats = [[self.sweep.job(path) for path in setting] for setting in going]
            criterion = common_criterion(chain(*repeats))
            if any(job.score(step) is not None and job.criterion != criterion for job in chain(*repeats)):
                raise UsageError("Halving needs the same checkpoint.metric and mode in all its jobs.")
            rows = [Row(jobs, step, criterion) for jobs in repeats]
            ahead = [row for row in rows if any(_is_ahead(job, step) for job in row.jobs)]
            ranking = ranked(row for row in rows if not any(row is other for other in ahead))
            if ahead or ranking:
                return list(map(_folders, ahead)), ranking
            if not any(job.has_broken_off for job in chain(*repeats)):
                raise UsageError(
                    f"No job has a value of checkpoint.metric at {goal}, so halving cannot choose. "
                    "With trainer.validate=false, name a metric of training."
                )
            if going := [reserve.pop(0)] if reserve else []:
                log.info("Halving: none of these has a result, so the best of the dropped takes their place.")
        return [], []


def _folders(row: Row) -> Setting:
    return [job.folder.path for job in row.jobs]


def _is_ahead(job: Result, step: int | None) -> bool:
    """Returns whether a job has gone past the step without a pause, as it may have under another plan."""
    return step is not None and step not in job.record.scores and has_passed(job.folder, step)
