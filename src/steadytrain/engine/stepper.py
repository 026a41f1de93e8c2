"""One step: fetch, compute gradients, ask the policies, and update or not."""

import logging
import math
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import torch

from steadytrain.contracts import (
    Alarm,
    Batch,
    BatchStream,
    GradientsReady,
    Scheduler,
    Sink,
    SkipUpdate,
    StepFinished,
    StepStarted,
    Stop,
)
from steadytrain.engine.hyperparameters import Hyperparameters
from steadytrain.engine.learner import Learner, Measured
from steadytrain.engine.policies import Policies
from steadytrain.engine.progress import Progress, Timing
from steadytrain.engine.recorder import Ledger, Recorder, Verdict
from steadytrain.errors import UsageError
from steadytrain.runs.incidents import StepLine

log = logging.getLogger(__name__)


class Upset(NamedTuple):
    """A step that could not be finished. The trainer must roll back or end the run."""

    verdict: Verdict
    step: int
    reason: str


@dataclass(kw_only=True)
class Stepper:
    stream: BatchStream
    learner: Learner
    scheduler: Scheduler
    hyperparameters: Hyperparameters
    policies: Policies
    recorder: Recorder | None
    sink: Sink
    progress: Progress
    timing: Timing
    ledger: Ledger
    accumulate: int
    steps_per_epoch: int | None
    log_every: int

    def fetch(self) -> list[Batch]:
        batches = [next(self.stream)]
        while len(batches) < self.accumulate and (self.steps_per_epoch or not batches[-1].last):
            batches.append(next(self.stream))
        return batches

    def announce(self, scalars: dict[str, float]) -> None:
        step, epoch = self.progress.step + 1, self.progress.epoch
        if self.hyperparameters.by_step:
            self.hyperparameters.drive(epoch, step, self.hyperparameters.by_step)
        self.policies.send("step_started", StepStarted(step, epoch), scalars, "_step")

    def step(self) -> Upset | None:
        """Requests that concern the trainer are left with the policies."""
        progress, step = self.progress, self.progress.step + 1
        scalars: dict[str, float] = {}
        started = perf_counter()
        batches = self.fetch()
        fetched = perf_counter()
        self.announce(scalars)
        if self.ledger.rollbacks and self.ledger.skips(step):
            self.learner.reset_task()
            self.sink.write("step", step, progress.epoch, {"train/skipped_step": 1.0})
            self._advance(batches, None)
            return None

        measured = self.learner.compute_gradients(batches)
        loss, norm, sums, outputs, overflow = measured
        event = GradientsReady(step, progress.epoch, loss, norm, sums["count"], overflow)
        self.policies.send("gradients_ready", event, scalars, "_step")
        requests = self.policies.agreed_requests()
        sound = math.isfinite(loss) and math.isfinite(norm)
        verdict = self._decide(requests, batches, measured, sound) if requests or not sound else None
        if isinstance(verdict, Upset):
            self._log(measured, None, scalars, started)
            return verdict

        updated = verdict in (None, "record") and not overflow
        self.learner.scaler.update(overflow)
        lr = None
        if updated:
            self.learner.finish_gradients(norm)
            scale = batches[0].lr_scale if len(batches) == 1 else fmean(batch.lr_scale for batch in batches)
            cut = self.ledger.lr_scale(step) if self.ledger.rollbacks else 1.0
            lr = self.hyperparameters.step_optimizer(scale * cut)
            progress.lr = lr / scale
        elif verdict:
            self.learner.undo_forward()
        stepped = perf_counter()
        self.timing.batch += fetched - started
        self.timing.step += stepped - fetched

        if self.recorder:
            self.recorder.history.append(StepLine(step, loss, lr, norm))
        logged = step % self.log_every == 0 or verdict is not None
        finished = StepFinished(
            step,
            progress.epoch,
            loss,
            _parts(sums) if outputs[0].parts else {},
            lr or 0.0,
            updated,
            logged,
            self.recorder.bytes if self.recorder else 0,
        )
        self.policies.send("step_finished", finished, scalars, "_step")
        if logged:
            self._log(measured, lr, scalars, started)
        requests = self.policies.agreed_requests()
        if requests and isinstance(
            late := self._decide(requests, batches, measured, True, updated=True), Upset
        ):
            return late
        self._advance(batches, measured if verdict in (None, "record") else None)
        return None

    def _decide(
        self,
        requests: list[Any],
        batches: list[Batch],
        measured: Measured,
        sound: bool,
        updated: bool = False,
    ) -> Upset | Verdict | None:
        step = self.progress.step + 1
        alarms = [request for request in requests if isinstance(request, Alarm)]
        skipping = SkipUpdate() in requests
        if skipping and updated:
            raise UsageError(
                "A policy asked for SkipUpdate after the update. Return it from gradients_ready."
            )
        self.policies.requests += [
            request for request in requests if not isinstance(request, Alarm | SkipUpdate)
        ]
        sound = sound or measured.overflow
        if not sound:
            what = "gradient" if math.isfinite(measured.loss) else "loss"
            alarms.append(Alarm(f"non-finite {what}"))
        if not alarms:
            return "skip" if skipping else None
        if self.recorder is None:
            if not (sound or skipping):
                return Upset("diverge", step, f"{alarms[-1].reason} at step {step}")
            if sound:
                raise UsageError(
                    f"A policy raised an alarm ({alarms[0].reason}), which needs policy.spike to be on."
                )
            return "skip"

        verdict, reason = self.recorder.judge(step, alarms, sound or skipping, updated, self.ledger)
        report = {
            "step": step,
            "epoch": self.progress.epoch,
            "reason": reason,
            "loss": measured.loss,
            "grad_norm": measured.grad_norm,
            "action": self.recorder.settings.action if verdict == "diverge" else verdict,
            "diverged": verdict == "diverge",
            "threads": torch.get_num_threads(),
            "ledger": vars(self.ledger),
        }
        self.recorder.record(report, batches, measured)
        if verdict in ("rollback", "diverge"):
            return Upset(verdict, step, f"{reason} at step {step}")
        if verdict == "stop":
            self.policies.requests.append(Stop(f"{reason} at step {step}"))
        return "skip" if skipping else verdict

    def _advance(self, batches: list[Batch], measured: Measured | None) -> None:
        """A dropped step keeps its number, but has no part in the epoch's means."""
        progress = self.progress
        progress.step += 1
        progress.epoch_steps += 1
        if measured:
            progress.add(measured.loss, measured.sums)
        self.scheduler.step_finished()
        if progress.epoch_steps >= self.steps_per_epoch if self.steps_per_epoch else batches[-1].last:
            progress.phase = "validate"

    def _log(self, measured: Measured, lr: float | None, scalars: dict[str, float], started: float) -> None:
        line = {
            "train/loss_step": measured.loss,
            "train/lr": lr or 0.0,
            "train/grad_norm": measured.grad_norm,
        }
        for name, value in _parts(measured.sums).items():
            line[f"train/loss_step/{name}"] = value
        if lr is None:
            line["train/skipped_step"] = 1.0
        for name in self.hyperparameters.by_step:
            line[f"policy/{name}_step"] = self.hyperparameters.values[name]
        line["time/step"] = perf_counter() - started
        self.sink.write("step", self.progress.step + 1, self.progress.epoch, scalars | line)


def _parts(sums: dict[str, float]) -> dict[str, float]:
    return {name[6:]: value / sums["count"] for name, value in sums.items() if name[:6] == "parts/"}
