"""The training loop. `Trainer.run` is the loop itself, and the methods after it take one step.

The trainer leaves three jobs to others: `Step` turns batches into an update, `Validator` scores the weights, and
`Checkpointer` saves and restores the state. lifecycle.py has all that comes before and after the loop.
"""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from torch import nn
from torch.optim import Optimizer

from steadytrain.boundary.media import apart
from steadytrain.contracts import (
    MAIN,
    Batch,
    Data,
    EpochStarted,
    GradientsReady,
    Logger,
    Policy,
    Save,
    Scheduler,
    Stateful,
    StepFinished,
    StepResult,
    StepStarted,
    Task,
    Update,
)
from steadytrain.engine import tags
from steadytrain.engine.averages import Averages, find_averagers
from steadytrain.engine.bindings import Bindings
from steadytrain.engine.checkpointer import Checkpointer
from steadytrain.engine.config import TrainerConfig
from steadytrain.engine.debugging import Repeated
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.frozen import FrozenTensors
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.engine.probe import Probe
from steadytrain.engine.requests import Outcome, Policies, Requests, Signals
from steadytrain.engine.step import Step
from steadytrain.engine.validator import Validator
from steadytrain.hardware.devices import choose_device
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import Generators, derive_seed, seed_everything
from steadytrain.loggers.metrics import MetricsLog
from steadytrain.recorder.incidents import StepLine
from steadytrain.recorder.recorder import Evidence, Recorder
from steadytrain.recorder.verdicts import ACCEPT, Verdict
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.state import modes
from steadytrain.state.attributes import Attributes
from steadytrain.state.modules import Buffers, ExtraState
from steadytrain.state.progress import Progress, Timing
from steadytrain.state.train_state import TrainState, scored_objects


class Trainer:
    """Trains a model on a task and prepared data. Further keywords, such as `max_steps`, make its `TrainerConfig`.

    `run` trains in memory. `lifecycle.fit` does the same while it writes logs and checkpoints to the run's folder.
    Other code may read the trainer's parts and call their methods, but never assigns to them.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        data: Data,
        optimizer: Optimizer,
        scheduler: Scheduler,
        checkpoints: Checkpoints,
        *,
        optimizers: Mapping[str, ScheduledOptimizer] | None = None,  # beside the main one
        update: Update | None = None,
        parallel: Parallel | None = None,  # which has distributed the model; by default, one process
        policies: Mapping[str, Policy] | None = None,
        loggers: Mapping[str, Logger] | None = None,
        metrics: Mapping[str, Any] | None = None,
        tracked: Mapping[str, Any] | None = None,  # further objects whose attributes are saved, by name
        signals: Signals | None = None,
        seed: int = 0,
        revision: int = 0,  # how often resumes have changed the config
        **settings: Any,
    ) -> None:
        self.config = config = TrainerConfig(**settings)
        if parallel is None:
            parallel = Parallel(Processes())
            parallel.distribute(model, task, choose_device(config.device))
        parallel.use_compiler(config.compile)
        self.model, self.task, self.data, self.checkpoints, self.seed = model, task, data, checkpoints, seed
        self.parallel, self.processes = parallel, parallel.processes

        self.progress, self.timing = Progress(ranking=str(checkpoints.criterion)), Timing()
        self.requests = Requests(signals or Signals(), self.processes, self.progress, revision)
        self.policies = Policies(policies or {}, self.requests)
        self.recorder = Recorder(self.policies.recording(), task, self.processes)
        self.metrics_log = MetricsLog(checkpoints.folder, loggers or {})
        self.frozen = FrozenTensors(model, checkpoints.folder, self.processes)

        main = ScheduledOptimizer(optimizer, scheduler, config.clip_norm)
        self.optimizers = Optimizers({MAIN: main, **dict(sorted((optimizers or {}).items()))})
        around_forward = self.policies.around_forward if self.policies.listen_to("around_forward") else None
        self.step = Step(
            parallel,
            self.optimizers,
            update,
            config,
            self.frozen,
            self.policies.see_gradients,
            around_forward,
        )
        targets = {"model": model, "task": task, "update": self.step.update}
        self.bindings = Bindings(self.policies.by_name, self.optimizers, targets, self.progress)
        # All that may read a validation's scores, by key in the config.
        self.watchers = self.optimizers.by_key("optimizer") | self.optimizers.by_key("scheduler")
        self.watchers |= self.policies.by_key

        modes.start_training(model)
        users_objects = scored_objects(model, task, data) | targets | self.watchers | dict(tracked or {})
        self.attributes = Attributes(users_objects, self.bindings.driven)
        stream = data.stream("train", seed, self.processes.shard)
        self.stream = Repeated(stream) if config.debug == "overfit" else stream
        self.evaluator = Evaluator(parallel, config.precision, metrics, self.attributes)
        self.probe = Probe(self.evaluator, data, seed)
        averagers = find_averagers(self.optimizers, self.policies.by_key)
        self.averages = Averages(averagers, self.evaluator, self.stream, self.frozen)

        self.state = self._name_the_state()
        self.checkpointer = Checkpointer(
            self.state,
            checkpoints,
            task=task,
            requests=self.requests,
            bindings=self.bindings,
            averages=self.averages,
            frozen=self.frozen,
            recorder=self.recorder,
            probe=self.probe,
            metrics_log=self.metrics_log,
            watchers=self.watchers,
        )
        self.validator = Validator(
            config,
            data,
            seed,
            state=self.state,
            step=self.step,
            evaluator=self.evaluator,
            probe=self.probe,
            averages=self.averages,
            optimizers=self.optimizers,
            policies=self.policies,
            requests=self.requests,
            bindings=self.bindings,
            recorder=self.recorder,
            checkpointer=self.checkpointer,
            metrics_log=self.metrics_log,
        )

        self.max_epochs = data.usual_epochs() if config.max_epochs == "auto" else config.max_epochs
        self.total_steps = config.count_steps(self.stream, self.max_epochs)
        with self.attributes.setting_up():  # A checkpoint must not bring back the plan for another length.
            for scheduled in self.optimizers.values():
                scheduled.scheduler.plan(self.total_steps)
        self.fetch_failed_cleanly = False  # reading a batch has raised, and the state is still a whole step's
        if self.processes.count > 1:  # Each process needs dropout masks of its own.
            seed_everything(derive_seed(seed, "rank", self.processes.rank))

    def _name_the_state(self) -> TrainState:
        """A resume is exact for what is named here, and for the attributes of users' objects, and for nothing else."""
        shared: dict[str, Stateful] = {
            "scaler": self.step.scaler,
            "policies": self.policies,
            "probe": self.probe,
        }
        if self.recorder.is_on:
            shared["recorder"] = self.recorder
        if not self.step.is_plain:
            shared["update"] = self.step.update
        per_rank: dict[str, Stateful] = {
            "stream": self.stream,
            "task": self.task,
            "random": Generators(self.parallel.device),
        }
        if self.processes.count > 1:
            per_rank["extra_state"] = ExtraState(self.model)
        if self.parallel.shards_gradients:  # DDP gives every process the first one's buffers; FSDP does not.
            per_rank["buffers"] = Buffers(self.model, persistent_too=True)
        return TrainState(
            self.progress,
            self.timing,
            self.model,
            self.optimizers,
            self.attributes,
            self.averages.weights,
            shared,
            per_rank,
            self.parallel.device,
        )

    # The loop

    def run(self, until: int | None = None, validated: bool = True) -> Outcome | None:
        """Trains from the present state, and returns how the run ended, or None once step `until` is done.

        Step `until` is done once any validation that follows it has run. With `validated=False` this returns before
        that validation, which the next call then begins with.
        Resume, rollback, replay, branch and verify are all `checkpointer.restore(state)` followed by this.
        """
        progress, requests, checkpointer = self.progress, self.requests, self.checkpointer

        def may_validate() -> bool:
            return progress.validation_due and (validated or progress.step != until)

        while not self.at_limit() and (progress.step != until or may_validate()):
            if not progress.validation_due:  # A state may have been saved between a step and its validation.
                verdict = self._train_step()
                if verdict.action == "rollback":
                    checkpointer.roll_back()
                    continue
                if verdict.action == "diverge":
                    return Outcome("diverged", verdict.reason)
            if may_validate() and not requests.pause:
                if not checkpointer.weights_are_finite():
                    return Outcome("diverged", f"the weights overflowed by step {progress.step}")
                self.validator.run_what_is_due()
            # A step and a validation both end with `requests.agree()`, so all processes take the same branch here.
            if requests.pause:
                checkpointer.save()
                return requests.pause
            if not self.at_limit():
                checkpointer.between_steps()
        return None if progress.step == until else self.finish()

    def run_through_pauses(self, until: int, validated: bool = True) -> Outcome | None:
        """Runs as `run` does, but ignores a policy's pauses. For reruns, to which the run's time limit does not apply."""
        while (outcome := self.run(until, validated)) and outcome.status == "interrupted":
            self.requests.clear()
        return outcome

    def at_limit(self) -> bool:
        """Returns whether the run has nothing left to do: it was stopped or has reached a limit, and is validated."""
        progress = self.progress
        return not progress.validation_due and (
            progress.stop_reason is not None
            or progress.step >= (self.config.max_steps or math.inf)
            or progress.epoch >= (self.max_epochs or math.inf)
        )

    def finish(self) -> Outcome:
        """Ends a run that is at its limit: validates an unfinished epoch, and saves."""
        progress = self.progress
        if progress.phase == "train" and not progress.is_cut_short:
            self.validator.cut_epoch_short()
        self.checkpointer.save()
        status = "completed" if progress.stop_reason is None else "stopped"
        return self.requests.pause or Outcome(status, progress.stop_reason)

    # One step

    def _train_step(self) -> Verdict:
        progress, rollbacks, started = self.progress, self.recorder.rollbacks, perf_counter()
        batches, number = self.begin_step(), progress.step + 1
        if is_skipped := rollbacks.skips(number):
            self.task.reset()
            self.step.schedule()
        else:
            verdict = self.step.run(number, batches, self.judge_gradients, rollbacks.lr_scale(number))
            if verdict.abandons_step:
                self._log_step()
                return verdict
        if is_skipped or not self.step.results:  # Without results, its batches had no label.
            self.requests.agree(in_step=True)  # Objections to a step that is not taken are dropped.
            self.metrics_log.write("step", number, progress.epoch, {"train/skipped_step": 1.0})
        elif (afterwards := self._report_step(verdict)).abandons_step:
            return afterwards

        progress.end_step(validate=self.config.validates_after(number))
        if self.checkpoints.is_due(number):
            self.requests.ask(Save())
        steps = self.config.steps_per_epoch
        if progress.epoch_steps >= steps if steps else batches[-1].last:
            progress.phase = "validate"
            self.validator.announce()
        self.requests.agree()
        self.timing.train += perf_counter() - started
        return ACCEPT

    def begin_step(self) -> list[Batch]:
        """Begins an epoch if one is due, tells the policies of the step, and returns its batches."""
        progress = self.progress
        if progress.phase == "between":
            progress.begin_epoch()
            self.step.whole_metrics.reset()
            self.bindings.drive_all()
            self.policies.emit("epoch_started", EpochStarted(progress.step, progress.epoch), progress.scalars)
        self._step_began, batches = perf_counter(), self._fetch()
        self._step_fetched = perf_counter()
        self._step_scalars: dict[str, Any] = {}  # what the policies answer during this step
        if self.bindings.by_step:
            self.bindings.drive(progress.epoch, progress.step + 1, self.bindings.by_step)
        event = StepStarted(
            progress.step + 1, progress.epoch, (progress.step + 1) % self.config.log_every == 0
        )
        self.policies.emit("step_started", event, self._step_scalars, "_step")
        return batches

    def _fetch(self) -> list[Batch]:
        """Reads the step's batches. If any process fails to, all raise, with their streams as they were."""
        stream, processes, config = self.stream, self.processes, self.config
        position, failure = stream.position(), None
        try:
            batches = [next(stream)]
            while len(batches) < config.accumulate and (config.steps_per_epoch or not batches[-1].last):
                batches.append(next(stream))
        except Exception as error:
            failure = error
        if processes.any(failure is not None) if processes.count > 1 else failure:
            stream.load_state_dict(position)
            # The state is no whole step's if an epoch was just announced, or if the half-read batch moved a dataset.
            has_moved = any(change.path.startswith("data.") for change in self.attributes.lasting_changes())
            self.fetch_failed_cleanly = self.progress.epoch_steps > 0 and not processes.any(has_moved)
            processes.raise_together(failure)
        return batches

    def judge_gradients(self, result: StepResult) -> Verdict:
        """Shows the gradients to the policies, and returns whether they may reach the weights. `Step` calls this."""
        event = GradientsReady(
            self.progress.step + 1,
            self.progress.epoch,
            result.loss,
            result.grad_norm,
            result.sums["count"],
            result.overflow,
            result.optimizers[0],
            self.step.parameters(result.optimizers) if self.policies.see_gradients else (),
        )
        self.policies.emit("gradients_ready", event, self._step_scalars, "_step")
        return self._judge(updated=False)

    def _judge(self, updated: bool) -> Verdict:
        """Asks the recorder for a verdict if a policy has objected, or if a number is not finite."""
        objections, step = self.requests.agree(in_step=True), self.step
        if not objections and (updated or step.judged[-1].is_finite):
            return ACCEPT
        evidence = Evidence(
            step.number,
            self.progress.epoch,
            step.batches,
            step.judged[-1],
            len(step.judged) - 1,
            updated,
            self.policies.step_values,
        )
        verdict = self.recorder.judge(objections, evidence)
        if verdict.action == "stop":
            self.requests.stop(verdict.reason)
        return verdict

    def _report_step(self, verdict: Verdict) -> Verdict:
        """Tells the policies and the log what came of the step. The policies may still object."""
        progress, step, number = self.progress, self.step, self.step.number
        self.timing.batch += self._step_fetched - self._step_began
        self.timing.step += perf_counter() - self._step_fetched
        result = step.results.get(MAIN) or next(iter(step.results.values()))
        rates = step.turns[MAIN].rates if MAIN in step.turns else None
        lr = rates[""] if rates else None
        updated = lr is not None or any(turn.rates for turn in step.turns.values())
        if lr is not None:
            progress.lr = lr / step.batch_scale
        if not verdict.drops_update:  # A dropped step keeps its number, but has no part in the epoch's means.
            progress.add(step.results)
        self.recorder.history.append(StepLine(number, result.loss, lr, result.grad_norm))
        logged = number % self.config.log_every == 0 or verdict.action != "accept"
        parts = result.parts if result.outputs[0].parts else {}
        event = StepFinished(
            number, progress.epoch, result.loss, parts, lr or 0.0, updated, logged, self.recorder.ring.bytes
        )
        self.policies.emit("step_finished", event, self._step_scalars, "_step")
        if logged:
            self._log_step()
        elif len(self.optimizers) > 1:  # One whose turns fall between the logged steps must still be seen.
            progress.unlogged |= apart(tags.step_values(step))[0]
        return self._judge(updated=True)

    def _log_step(self) -> None:
        progress = self.progress
        line, progress.unlogged = self._step_scalars | progress.unlogged | tags.step_values(self.step), {}
        line |= (values := self.policies.step_values())
        self.recorder.note_layers(self.step.number, values)
        if self.step.was_dropped:
            line["train/skipped_step"] = 1.0
        line |= {f"policy/{name}_step": self.bindings.values[name] for name in self.bindings.by_step}
        line["time/step"] = perf_counter() - self._step_began
        self.metrics_log.write("step", self.step.number, progress.epoch, line)
