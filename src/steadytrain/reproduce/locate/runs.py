"""Sets up the two sides for `verify` and for `diff --locate`, and puts what they find into words."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.loggers.metrics import differing, read_metrics, tags_of
from steadytrain.reproduce.any_step import state_at
from steadytrain.reproduce.comparing import Difference
from steadytrain.reproduce.history import History
from steadytrain.reproduce.locate.parting import Finding, stage_of
from steadytrain.reproduce.locate.search import Located, Origin, go_on, locate
from steadytrain.reproduce.locate.summaries import GIVEN_ROUNDING
from steadytrain.reproduce.rerun import Order, Result
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode, check_usable
from steadytrain.runs.folder import step_folders

log = logging.getLogger(__name__)

OF_THE_MACHINE = {"trainer.threads", "trainer.device"}


def as_logged(difference: Difference) -> Finding:
    """Returns what the logs alone say of a difference. Only a tiny one passes for rounding."""
    tag, size = difference.first or (None, 1.0)
    kind = "rounding" if size <= GIVEN_ROUNDING else "change"
    return Finding(difference.step, stage_of(tag) if tag else "update", None, size, kind)


def locate_edit(history: History, order: Order, result: Result, step: int) -> Located:
    """Compares the run's kept code with what `verify` has just rerun in `order.scratch`, up to a step."""
    stretch = history.stretches[result.stretch]
    own, kept = (step_folders(folder.checkpoints) for folder in (RunFolder(order.scratch), history.folder))
    # The rerun has saved a state of its own wherever it had matched a checkpoint, and at each change of config.
    start = max([order.start, *(saved for saved in own if saved < step or saved == stretch.step)])
    log.info("Comparing the kept code with today's, from step %d.", start)
    # Even if step 0 was saved, each side must draw its own first weights.
    checkpoints = (
        (kept.get(start) or own.get(start), own.get(start) or kept.get(start)) if start else (None, None)
    )
    found = locate(*_kept_and_todays(history, order, result.stretch, start, checkpoints), step)
    if found.change or not found.rounding:
        return found
    # The kept code may not be all that differs from the run, and then an edit's rounding must not pass for the cause.
    lines = (tags_of(line) for line in read_metrics(history.folder.metrics) if line["step"] == step)
    recorded = {tag: value for line in lines for tag, value in line.items() if tag in found.logged}
    if differing(recorded, found.logged) and not stretch.config["trainer"]["compile"]:
        raise UsageError(
            f"The edit rounds otherwise at step {found.rounding.step}, "
            "but the kept code does not give the record's values either."
        )
    for place in range(result.stretch + 1, len(history.stretches)):
        if found.checkpoints:
            go_on(*_kept_and_todays(history, order, place, found.reached, found.checkpoints), found)
    return found


def _kept_and_todays(
    history: History, order: Order, place: int, step: int, checkpoints: Sequence[Path | None]
) -> tuple[Origin, Origin]:
    """Returns the sides for the stretch at this place in the history, from their checkpoints of a step."""
    order = replace(order, stretch=place, start=step, end=_end_of(history, place))
    start = history.stretches[place].start
    # The old side has the run's own threads and device, but a run of a GPU may be verified without one.
    left_out = OF_THE_MACHINE if start.device == "cpu" else {"trainer.threads"}
    settings = {key: value for key, value in order.settings.items() if key not in left_out}
    old = _kept(history, replace(order, settings=settings), ".old", checkpoints[0])
    new = Origin(replace(order, scratch=str(Path(order.scratch, ".new"))), start, checkpoints[1])
    return old._replace(is_followed=place + 1 < len(history.stretches)), new


def _kept(history: History, order: Order, name: str, checkpoint: Path | None) -> Origin:
    start = history.stretches[order.stretch].start
    check_usable(KeptCode.read(history.folder, start.code), order.trust, "--trust")
    return Origin(replace(order, scratch=str(Path(order.scratch, name)), saved_code=True), start, checkpoint)


def _end_of(history: History, place: int) -> int:
    later = history.stretches[place + 1 :]
    return later[0].step if later else history.last_step + (history.record.status == "diverged")


def locate_between(
    runs: tuple[History, History], step: int, same_at: int, scratch: Path, trust: bool
) -> Located:
    """Compares two runs that differ by `step`, each with its own kept code. `same_at` is a step with equal weights."""
    stretches = [run.at(max(step - 1, 0)) for run in runs]
    if len({stretch.start.processes for stretch in stretches}) > 1:
        raise UsageError(
            "They had different numbers of processes, so their steps cannot be laid side by side."
        )
    start, origins = max(same_at, *(stretch.step for stretch in stretches)), []
    places = [run.stretches.index(stretch) for run, stretch in zip(runs, stretches, strict=True)]
    end = min(map(_end_of, runs, places))
    for letter, run, place in zip("AB", runs, places, strict=True):
        state = state_at(run, start, scratch / f"state{letter}", trust) if start else None
        order = Order(str(run.folder.path), str(scratch), start, end, trust=trust, stretch=place)
        origins.append(_kept(run, order, letter, state))
    log.info("Comparing the two runs from step %d.", start)
    return locate(origins[0], origins[1], step)
