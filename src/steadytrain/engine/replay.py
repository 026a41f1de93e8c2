"""Reruns the steps up to an incident, and has it diagnosed."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from steadytrain.contracts import StepResult
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import UsageError
from steadytrain.recorder import diagnosis
from steadytrain.recorder.incidents import read_incident
from steadytrain.recorder.verdicts import Verdict
from steadytrain.runs.folder import RunFolder, step_folders
from steadytrain.runs.snapshots import snapshot
from steadytrain.runs.storage import read_state

log = logging.getLogger(__name__)


def starting_state(incident: Path) -> Path | None:
    """One of its own, or else a checkpoint of its run. None stands for the run's beginning."""
    step = read_incident(incident)["step"]
    for folder in incident / "states", RunFolder(incident.resolve().parents[1]).checkpoints:
        if states := {at: path for at, path in step_folders(folder).items() if at < step}:
            # Two steps back if possible, to have an ordinary step to compare with.
            return states[max((at for at in states if at < step - 1), default=step - 1)]
    return None


def replay(trainer: Trainer, incident: Path) -> str:
    """The trainer's folder must be a scratch one, since policies may write to it."""
    report, parallel = read_incident(incident), trainer.parallel
    step, turn = report["step"], report.get("turn", 0)
    torch.set_num_threads(report["threads"])
    if state := starting_state(incident):
        trainer.load(read_state(state, lazily=True))
    start, trainer.progress.stop_reason = trainer.progress.step, None  # a resume went on from a stop
    if state is None or state.parent.parent != incident:
        log.info("The incident holds no state, so steps %d to %d are run again.", start + 1, step)
    vars(trainer.recorder.rollbacks).update(report["ledger"])
    trainer.check()
    trainer.start_policies()
    _run_until(trainer, max(start, step - 2))
    before = snapshot(trainer.frozen.set_apart(trainer.registry.state_dict()))

    # Once untouched, for the loss; then again with hooks, which compiled code would not see.
    _run_until(trainer, step - 1)
    loss, recorded = _examine_next_step(trainer, turn, lambda result: result.loss), float(report["loss"])
    same = loss == recorded or (math.isnan(loss) and math.isnan(recorded))

    def diagnose(result: StepResult) -> list[str]:
        return [
            *diagnosis.describe_samples(parallel.task, parallel.processes, trainer.step.batches, result),
            *(diagnosis.first_wild(kind, peaks[kind], earlier[kind]) for kind in ("output", "gradient")),
            *diagnosis.largest_gradients(
                parallel.model, set(trainer.step.parameters(result.optimizers)), result.grad_norm
            ),
        ]

    trainer.restore(before)
    parallel.compiled = False
    with diagnosis.watching(parallel.model) as earlier:
        _run_until(trainer, step - 1)
    with diagnosis.watching(parallel.model) as peaks:
        findings = _examine_next_step(trainer, turn, diagnose)
    return "\n".join(
        [
            f"Incident at step {step}: {report['reason']}",
            f"Replayed from step {start}: loss {loss!r}, recorded {recorded!r}: "
            + ("bit-identical." if same else "DIFFERENT, so what follows may not describe the incident."),
            *findings,
        ]
    )


def _run_until(trainer: Trainer, step: int) -> None:
    while outcome := trainer.run(until=step):
        if outcome.status != "interrupted":
            raise UsageError(
                f"The replay ended at step {trainer.progress.step}, before the incident: it is not exact."
            )
        trainer.requests.pause = None  # the run's time limit is not the replay's


def _examine_next_step(trainer: Trainer, turn: int, examine: Callable[[StepResult], Any]) -> Any:
    """Takes the step as far as the gradients of that turn, and returns what `examine` makes of them."""
    found, number = [], trainer.progress.step + 1

    def judge(result: StepResult) -> Verdict:
        if len(trainer.step.judged) <= turn:
            return trainer.judge_gradients(result)
        found.append(examine(result))
        return Verdict("skip")

    trainer.step.run(number, trainer.begin_step(), judge, trainer.recorder.rollbacks.lr_scale(number))
    trainer.requests.queue.clear()
    if not found:
        raise UsageError(f"Step {number} ended before the update of the incident: the replay is not exact.")
    return found[0]
