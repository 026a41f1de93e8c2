"""Sets up the two sides for `verify` and for `diff --locate`, and puts what they find into words."""

import logging
from dataclasses import replace
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.loggers.metrics import differing, read_metrics, tags_of
from steadytrain.reproduce.any_step import state_at
from steadytrain.reproduce.comparing import Difference
from steadytrain.reproduce.history import History
from steadytrain.reproduce.locate.parting import GIVEN_ROUNDING, Finding, stage_of
from steadytrain.reproduce.locate.search import Located, Origin, go_on, locate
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


def locate_edit(history: History, order: Order, result: Result) -> Located:
    """Compares the run's kept code with what `verify` has just rerun in `order.scratch`, and found to differ."""
    assert result.difference
    step, stretch = result.difference.step, history.stretches[result.stretch]
    own, kept = (step_folders(folder.checkpoints) for folder in (RunFolder(order.scratch), history.folder))
    # The rerun has saved a state of its own wherever it had matched a checkpoint, and at each change of config.
    start = max([order.start, *(saved for saved in own if saved < step or saved == stretch.step)])
    log.info("Comparing the kept code with today's, from step %d.", start)
    old, new = _kept_and_todays(
        history, replace(order, start=start, stretch=result.stretch), kept.get(start) or own.get(start)
    )
    new = new._replace(checkpoint=own.get(start) or kept.get(start))
    if not start:  # Even if step 0 was saved, each side must draw its own first weights.
        old, new = (origin._replace(checkpoint=None) for origin in (old, new))
    found = locate(old, new, step, _end_of(history, result.stretch))
    if found.change or not found.rounding:
        return found
    # The kept code may not be all that differs from the run, and then an edit's rounding must not pass for the cause.
    recorded = [tags_of(line) for line in read_metrics(history.folder.metrics) if line["step"] == step]
    if (
        any(
            differing({tag: line[tag] for tag in line.keys() & found.logged.keys()}, found.logged)
            for line in recorded
        )
        and not stretch.config["trainer"]["compile"]
    ):
        raise UsageError(
            f"The edit only rounds otherwise at step {found.rounding.step}, but the kept code does not give the record's values either."
        )
    for place in range(result.stretch + 1, len(history.stretches)):
        if found.change or found.reached < (start := history.stretches[place].step):
            break
        state = state_at(history, start, Path(order.scratch, f".state{place}"), order.trust)
        try:
            go_on(
                *_kept_and_todays(history, replace(order, start=start, stretch=place), state),
                found,
                _end_of(history, place),
            )
        except UsageError as error:
            found.notes.append(f"The run was resumed there, and what follows is not compared. {error}")
    return found


def _kept_and_todays(history: History, order: Order, checkpoint: Path | None) -> tuple[Origin, Origin]:
    start = history.stretches[order.stretch].start
    settings = {key: value for key, value in order.settings.items() if key not in OF_THE_MACHINE}
    # A run that was trained on a GPU may be verified without one.
    if start.device != "cpu":
        settings |= {key: order.settings[key] for key in order.settings.keys() & {"trainer.device"}}
    old = _kept(history, replace(order, settings=settings), ".old", checkpoint)
    return old, Origin(replace(order, scratch=str(Path(order.scratch, ".new"))), start, checkpoint)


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
    start, origins, ends = max(same_at, *(stretch.step for stretch in stretches)), [], []
    for letter, run, stretch in zip("AB", runs, stretches, strict=True):
        state = state_at(run, start, scratch / f"state{letter}", trust) if start else None
        order = Order(
            str(run.folder.path), str(scratch), start, step, trust=trust, stretch=run.stretches.index(stretch)
        )
        origins.append(_kept(run, order, letter, state))
        ends.append(_end_of(run, order.stretch))
    log.info("Comparing the two runs from step %d.", start)
    return locate(origins[0], origins[1], step, min(ends))
