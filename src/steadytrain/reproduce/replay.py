"""`replay=INCIDENT` reruns the steps up to an incident, and prints a diagnosis of the step that went wrong."""

import copy
import logging
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from steadytrain.config.defaults import fill_in
from steadytrain.contracts import StepResult
from steadytrain.engine import Outcome
from steadytrain.engine.lifecycle import start_policies
from steadytrain.engine.preflight import preflight
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import UsageError
from steadytrain.launch.context import BuildContext, Builder, ScratchRun
from steadytrain.launch.keeping_code import name_changes
from steadytrain.recorder import diagnosis
from steadytrain.recorder.incidents import read_incident
from steadytrain.recorder.verdicts import Verdict
from steadytrain.runs.folder import RunFolder, step_folders
from steadytrain.runs.storage import read_state
from steadytrain.state.copying import host_copy

log = logging.getLogger(__name__)


def replay_incident(job: BuildContext, build: Builder) -> Outcome:
    """Replays the incident in a scratch folder, where policies may write, and prints the diagnosis."""
    config, incident = job.config, Path(job.config["replay"]).expanduser()
    fill_in(config, copy.deepcopy(config), ())
    name_changes(job.folder, build=build)
    with tempfile.TemporaryDirectory() as scratch:
        has_state = _starting_state(incident) is not None
        run = ScratchRun(config, Path(scratch), job.processes, past=job.folder, has_state=has_state)
        with run.built(build) as trainer:
            findings = _replay(trainer, incident)
    job.processes.on_main(lambda: print(findings))
    return Outcome("completed")


def _starting_state(incident: Path) -> Path | None:
    """Returns a state that the incident holds, or else a checkpoint of its run. None means the run's beginning."""
    step = read_incident(incident)["step"]
    for folder in incident / "states", RunFolder(incident.resolve().parents[1]).checkpoints:
        if states := {at: path for at, path in step_folders(folder).items() if at < step}:
            # Two steps back if possible, to have an ordinary step to compare with.
            return states[max((at for at in states if at < step - 1), default=step - 1)]
    return None


def _replay(trainer: Trainer, incident: Path) -> str:
    report, parallel = read_incident(incident), trainer.parallel
    step, turn = report["step"], report.get("turn", 0)
    torch.set_num_threads(report["threads"])
    if state := _starting_state(incident):
        trainer.checkpointer.load(read_state(state, lazily=True))
    start = trainer.progress.step
    trainer.progress.withdraw_stop()  # A resume may have gone on from a stop.
    if state is None or state.parent.parent != incident:
        log.info("The incident holds no state, so steps %d to %d are run again.", start + 1, step)
    trainer.recorder.load_rollbacks(report["ledger"])
    preflight(trainer)
    start_policies(trainer)
    _run_until(trainer, max(start, step - 2))
    before = host_copy(trainer.checkpointer.live_state())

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

    trainer.checkpointer.restore(before)
    parallel.use_compiler(False)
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
    if trainer.run_through_pauses(step):
        raise UsageError(
            f"The replay ended at step {trainer.progress.step}, before the incident: it is not exact."
        )


def _examine_next_step(trainer: Trainer, turn: int, examine: Callable[[StepResult], Any]) -> Any:
    """Takes the step as far as the gradients of that turn, and returns what `examine` makes of them."""
    found, number = [], trainer.progress.step + 1

    def judge(result: StepResult) -> Verdict:
        if len(trainer.step.judged) <= turn:
            return trainer.judge_gradients(result)
        found.append(examine(result))
        return Verdict("skip")

    trainer.step.run(number, trainer.begin_step(), judge, trainer.recorder.rollbacks.lr_scale(number))
    trainer.requests.clear()
    if not found:
        raise UsageError(f"Step {number} ended before the update of the incident: the replay is not exact.")
    return found[0]
