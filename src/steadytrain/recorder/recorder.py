"""The flight recorder, which keeps recent states, judges alarms, and gathers the evidence for an incident."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from steadytrain.contracts import MAIN, Alarm, Batch, Recording, SkipUpdate, State, StepResult, Task
from steadytrain.errors import UsageError, WriteError
from steadytrain.files.redaction import redacted
from steadytrain.hardware.processes import Processes
from steadytrain.loggers.curves import Curve
from steadytrain.loggers.metrics import read_metrics
from steadytrain.recorder.diagnosis import RECENT, TELLING, layer_of_spike, sample_losses, worst_first
from steadytrain.recorder.incidents import Incidents, StepLine
from steadytrain.recorder.ring import Ring
from steadytrain.recorder.verdicts import ACCEPT, Rollbacks, Verdict
from steadytrain.runs.folder import RunFolder
from steadytrain.state.copying import host_copy
from steadytrain.tensors import tensors_in

log = logging.getLogger(__name__)

_HISTORY_STEPS = 200
_OFF = Recording("off", *[0] * 9)


class Evidence(NamedTuple):
    """All that the recorder is told about a step that it must judge."""

    step: int
    epoch: int
    batches: Sequence[Batch]
    result: StepResult
    turn: int  # how many times the step had been judged before: once for each update that it makes
    updated: bool  # the objections came too late to drop the update
    values: Callable[[], Mapping[str, Any]]  # asks the policies for the step's values, by tag


class Recorder:
    """The flight recorder. Without settings it keeps nothing, and non-finite numbers end the run."""

    def __init__(self, settings: Recording | None, task: Task, processes: Processes) -> None:
        self.is_on, self.settings = settings is not None, settings or _OFF
        self._task, self._processes = task, processes
        self.ring, self.rollbacks = Ring(self.settings, processes), Rollbacks()
        self.history: deque[StepLine] = deque(maxlen=_HISTORY_STEPS)
        # Logged steps with their layers' values. There are spare ones, since a rollback takes the latest away.
        self._layers: deque[tuple[int, dict[str, float]]] = deque(maxlen=2 * RECENT)
        self._incidents: Incidents | None = None  # none are written before `keep_incidents_in`
        self._last_alarm: int | None = None
        self._skipped_in_a_row = 0
        self._incident: int | None = None  # the one that is still being recorded
        self._room = 0  # for how many steps that incident still has room to save states

    def keep_incidents_in(self, folder: RunFolder, step: int) -> None:
        """From this step on, writes each incident to the run's folder. A rerun never calls this."""
        undone = {last for _, last in self.rollbacks.rollbacks}  # These lie ahead, and do not come again.
        self._incidents = Incidents(folder, self._processes, lambda at: at <= step or at in undone)

    def note_layers(self, step: int, values: Mapping[str, Any]) -> None:
        """Keeps what a step has logged of its layers, from which an incident learns what is usual for them."""
        if telling := {tag: value for tag, value in values.items() if tag.startswith(TELLING)}:
            self._layers.append((step, telling))

    def recall_layers(self, folder: RunFolder) -> None:
        """Notes the steps that earlier starts have logged, so that a resume does not change which layer is named."""
        for line in read_metrics(folder.metrics) if self._processes.is_main else ():
            self.note_layers(line["step"], line)

    def load_rollbacks(self, ledger: Mapping[str, Any]) -> None:
        """Replaces the list of rollbacks, and so which steps are skipped."""
        vars(self.rollbacks).update(ledger)

    def close(self) -> None:
        """Draws the plots that incidents still lack."""
        if self._incidents:
            try:
                self._incidents.close_files()
            except WriteError as error:  # A plot must not hide how the run has ended.
                log.warning("An incident has no plot. %s", error)

    def snapshot_if_due(self, step: int, state_dict: Callable[[], State], first: bool = False) -> None:
        """Copies the state if the ring or an open incident wants it. `first` marks this process's starting state."""
        for_ring = self.is_on and (first or step % self.settings.every == 0)
        if not for_ring and self._incident is None:
            return
        state = self.ring.copy(state_dict())
        if self._incident is not None and self._incidents:
            if state and self._incident <= step < self._incident + self._room:
                self._incidents.add_state(self._incident, step, state)
            if step >= self._incident + self.settings.after - 1:
                self.close_incident()
        if for_ring and state:
            self.ring.add(step, state)

    # Verdicts

    def judge(self, objections: Sequence[Alarm | SkipUpdate], evidence: Evidence) -> Verdict:
        """Decides what becomes of a step that has objections or a non-finite number, and records any incident.

        All processes must call it with the same objections, so that they come to the same verdict.
        """
        result, skipping = evidence.result, SkipUpdate() in objections
        if skipping and evidence.updated:
            raise UsageError(
                "A policy asked for SkipUpdate after the update. Return it from gradients_ready."
            )
        alarms = {redacted(objection.reason) for objection in objections if isinstance(objection, Alarm)}
        finite = evidence.updated or result.overflow or result.is_finite
        if not finite:
            alarms.add(f"non-finite {'gradient' if math.isfinite(result.loss) else 'loss'}")
        verdict, reason = ACCEPT, "; ".join(sorted(alarms))
        if alarms and not evidence.updated and result.optimizers[0] != MAIN:
            reason += f" for optimizers.{result.optimizers[0]}"
        if alarms and self.is_on:
            verdict = self._on_alarm(reason, finite or skipping, evidence)
            self._record(verdict, evidence)
        elif alarms and finite:
            raise UsageError(f"A policy raised an alarm ({reason}), which needs policy.spike to be on.")
        elif alarms and not skipping:
            verdict = Verdict("diverge", reason)
        if skipping and not verdict.drops_update:
            return Verdict("skip")
        return Verdict(verdict.action, f"{verdict.reason} at step {evidence.step}")

    def _on_alarm(self, reason: str, harmless: bool, evidence: Evidence) -> Verdict:
        settings = self.settings
        action: Any = "record" if settings.action == "skip" and evidence.updated else settings.action
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if self._last_alarm == evidence.step - 1 else 1
        if action == "record" and not harmless:
            return Verdict("diverge", reason)
        if action == "skip" and self._skipped_in_a_row > settings.max_skips:
            return Verdict("diverge", f"{reason}, after {settings.max_skips} skipped steps in a row")
        if action == "rollback" and len(self.rollbacks.rollbacks) >= settings.max_rollbacks:
            return Verdict("diverge", f"{reason}, after {settings.max_rollbacks} rollbacks")
        return Verdict(action, reason)

    def roll_back(self, step: int) -> State:
        """Notes which steps are to be skipped, and returns the state to restore.

        Steps from that state up to the skipped ones come out as before, so the result does not depend
        on which states the ring happens to hold, and a kill cannot change it.
        """
        earlier = self.rollbacks.rollbacks
        floor = earlier[-1][0] if earlier else 1
        first = min(step, max(step - self.settings.lookback, floor, min(self.ring.states) + 1))
        earlier.append([first, step])
        self.rollbacks.lr_factors.append(self.settings.lr_factor)
        target = self.ring.rewind(first - 1)
        self.history = deque((line for line in self.history if line.step <= target), _HISTORY_STEPS)
        while self._layers and self._layers[-1][0] > target:
            self._layers.pop()
        log.warning("Rolling back to step %d; steps %d to %d will be skipped.", target, first, step)
        return self.ring.states[target]

    # Incidents

    def _record(self, verdict: Verdict, evidence: Evidence) -> None:
        """Opens an incident, unless this alarm belongs to the last one."""
        step, result, settings = evidence.step, evidence.result, self.settings
        same_event = self._last_alarm is not None and step - self._last_alarm <= max(1, settings.after)
        self._last_alarm = step
        if self._incidents is None or same_event:
            return
        action = settings.action if verdict.action == "diverge" else verdict.action
        told, began = f"Step {step}: {verdict.reason} (action: {action}).", {}
        if layer := self._layer_of(evidence):
            told, began = f"{told} It began in the layer {layer}.", {"layer": layer}
        self._incidents.note({"step": step, "reason": verdict.reason, "action": action, **began})
        if self._incidents.count_besides(step) >= settings.max_incidents:
            log.warning("%s No evidence is kept: max_incidents is reached.", told)
            return
        samples, losses, text, data = self._gather_batches(evidence)
        report = {
            "step": step,
            "epoch": evidence.epoch,
            "reason": verdict.reason,
            **began,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "optimizer": result.optimizers[0],
            "turn": evidence.turn,
            "action": action,
            "diverged": verdict.action == "diverge",
            "threads": torch.get_num_threads(),
            "ledger": vars(self.rollbacks),
            "samples": samples,
            "highest_losses": [{"sample": int(at), "loss": loss} for at, loss in worst_first(losses)[:5]],
        }
        states = dict(list(self.ring.states.items())[-max(1, self.ring.budget) :])
        lines = [line for line in self.history if line.step < step]
        lines.append(StepLine(step, result.loss, None, result.grad_norm))
        self._incidents.open(report, states, data, "".join(text), lines)
        self._incident, self._room = step, min(settings.after, self.ring.budget - len(states))
        log.warning("%s To diagnose it: replay=%s", told, self._incidents.path(step))

    def _layer_of(self, evidence: Evidence) -> str | None:
        """Returns the layer in which the spike began, if a policy measures the layers and one stands out."""
        now = {tag: value for tag, value in evidence.values().items() if tag.startswith(TELLING)}
        lines = [*(line for line in self._layers if line[0] < evidence.step), (evidence.step, now)]
        curves = {
            tag: Curve(*np.array([(step, values[tag]) for step, values in lines if tag in values]).T)
            for tag in now
        }
        return self._processes.on_main(lambda: layer_of_spike(curves, evidence.step))

    def _gather_batches(self, evidence: Evidence) -> list[list[Any]]:
        """Returns all processes' sample indices, (sample, loss) pairs, lines of text, and data."""
        real = [batch for batch in evidence.batches if not batch.filler]
        mine = (
            [int(sample) for batch in real for sample in batch.samples],
            sample_losses(evidence.batches, evidence.result),
            [line for batch in real for line in self._describe(batch)],
            [host_copy(batch.data) for batch in real if tensors_in(batch.data)],
        )
        return [
            [item for part in parts for item in part]
            for parts in zip(*self._processes.gather(mine), strict=True)
        ]

    def _describe(self, batch: Batch) -> list[str]:
        texts = self._task.describe(batch.data) or [""] * len(batch.samples)
        return [
            f"{sample}\t{text!r}\n" if text else f"{sample}\n"
            for sample, text in zip(batch.samples, texts, strict=True)
        ]

    def close_incident(self) -> None:
        """Finishes the incident that is being recorded, if there is one."""
        incident, self._incident, history = self._incident, None, self.history
        if (
            incident is not None
            and self._incidents
            and history
            and history[0].step <= incident <= history[-1].step
        ):
            self._incidents.close(incident, history)

    # State

    def add_to_checkpoint(self, state: State, step: int) -> list[int]:
        """Adds what a rollback after a resume needs. Returns the steps to which one could still go."""
        state["shared"]["ledger"] = host_copy(vars(self.rollbacks))
        if (anchor := self.ring.anchor(step)) is None:
            return []
        for part in ("shared", "rank"):
            state[part]["anchor"] = self.ring.states[anchor][part]
        return [kept for kept in self.ring.states if kept >= anchor]

    def take_from_checkpoint(self, state: State, same_config: bool) -> None:
        """Restores what `add_to_checkpoint` added: past rollbacks, and the state that a new one would need."""
        self.load_rollbacks(state["shared"].get("ledger", {}))
        # Rolling back past a change of config would apply it to steps that were taken without it.
        if self.is_on and same_config and "anchor" in state["rank"]:
            anchor = {part: state[part]["anchor"] for part in ("shared", "rank")}
            self.ring.states[anchor["shared"]["progress"]["step"]] = anchor

    def state_dict(self) -> State:
        return {
            "last_alarm": self._last_alarm,
            "skipped_in_a_row": self._skipped_in_a_row,
            "incident": self._incident,
            "room": self._room,
        }

    def load_state_dict(self, state: State) -> None:
        self._last_alarm, self._skipped_in_a_row = state["last_alarm"], state["skipped_in_a_row"]
        self._incident, self._room = state["incident"], state["room"]
