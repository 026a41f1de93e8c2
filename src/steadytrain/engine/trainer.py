"""The loop, and in the order of their use what it calls: a step, validation, saving and restoring, the end."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from time import perf_counter
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.boundary import modes
from steadytrain.boundary.media import apart
from steadytrain.boundary.modules import Buffers, ExtraState
from steadytrain.boundary.packing import copied
from steadytrain.contracts import (
    MAIN,
    Batch,
    Data,
    EpochStarted,
    Evaluating,
    GradientsReady,
    Logger,
    Policy,
    RunFinished,
    RunStarted,
    Save,
    Scheduler,
    State,
    Stateful,
    StepFinished,
    StepResult,
    StepStarted,
    StepValidated,
    Update,
    ValidationStarted,
)
from steadytrain.engine import debugging, startup, tags
from steadytrain.engine.averages import Averages
from steadytrain.engine.bindings import Bindings
from steadytrain.engine.determinism import Determinism
from steadytrain.engine.epoch_line import report_epoch
from steadytrain.engine.evaluation import Evaluation, Evaluator
from steadytrain.engine.final_test import score_test_split
from steadytrain.engine.first_check import check_first_step
from steadytrain.engine.frozen import FrozenTensors
from steadytrain.engine.hardware import Precision, synchronize
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.probe import Probe
from steadytrain.engine.requests import Outcome, Policies, Requests, Signals
from steadytrain.engine.salvage import save_last_whole_step
from steadytrain.engine.state import Progress, Registry, Timing, own_part, scored_objects
from steadytrain.engine.step import Step
from steadytrain.engine.validation import Validation, batch_limits
from steadytrain.errors import WriteError
from steadytrain.loggers.metrics import MetricsLog
from steadytrain.randomness import Generators, derive_seed, generators_preserved, seed_everything
from steadytrain.recorder.incidents import Incidents, StepLine
from steadytrain.recorder.recorder import Evidence, Recorder
from steadytrain.recorder.verdicts import ACCEPT, Verdict
from steadytrain.runs.best import Best, is_withdrawn
from steadytrain.runs.catalog import read_rescored
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.folder import FINISHED, FolderLost
from steadytrain.runs.snapshots import Copier
from steadytrain.runs.storage import remove_unused_frozen
from steadytrain.state.attributes import Attributes
from steadytrain.tensors import local_part
from steadytrain.values import Count, Natural, Positive

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Trainer:
    """Trains a model: `prepare`, `fit`, `close`. `run` is the loop."""

    data: Data
    parallel: Parallel  # holds the model and the task
    optimizer: Optimizer
    scheduler: Scheduler
    policies: Mapping[str, Policy]
    checkpoints: Checkpoints
    metrics: Mapping[str, Any] | None = None
    signals: Signals = field(default_factory=Signals)
    seed: Natural = 0
    revision: int = 0  # how often resumes have changed the config
    optimizers: Mapping[str, ScheduledOptimizer] = field(default_factory=dict)  # beside the main one
    update: Update | None = None
    loggers: Mapping[str, Logger] | None = None

    # conf/train.yaml explains these.
    max_epochs: Count | Literal["auto"] | None = None
    max_steps: Count | None = None
    default_epochs: Count | Literal["auto"] | None = None  # only the config reads it
    steps_per_epoch: Count | None = None
    log_every: Count = 50
    accumulate: Count = 1
    clip_norm: Positive | None = None
    precision: Precision = "fp32"
    compile: bool = False
    validate: bool = True
    test: bool = True
    device: str = "auto"
    threads: Count | None = None
    deterministic: Determinism = "auto"
    tf32: bool | None = None
    validate_every: Count | None = None
    validation_batches: Count | None = None
    debug: debugging.Debug | None = None
    log_samples: Natural = 3

    def __post_init__(self) -> None:
        model, task, processes = self.parallel.model, self.parallel.task, self.parallel.processes
        self.parallel.compiled = self.compile
        self.epoch_limit = self.data.usual_epochs() if self.max_epochs == "auto" else self.max_epochs
        self.progress, self.timing = Progress(ranking=str(self.checkpoints.criterion)), Timing()
        self.requests = Requests(self.signals, processes, self.progress, self.revision)
        self.dispatch = Policies(self.policies, self.requests)
        self.recorder = Recorder(startup.find_recording(self.policies), task, processes)
        self.metrics_log = MetricsLog(self.checkpoints.folder, self.loggers or {})

        self.frozen = FrozenTensors(model, self.checkpoints.folder, processes)

        main = ScheduledOptimizer(self.optimizer, self.scheduler, self.clip_norm)
        update = startup.checked_update(self.update)
        self.all_optimizers = optimizers = Optimizers({MAIN: main, **dict(sorted(self.optimizers.items()))})
        self.step = Step(
            self.parallel,
            optimizers,
            update,
            self.precision,
            self.debug == "anomaly",
            self.frozen,
            self.dispatch.see_gradients,
        )
        self.bindings = Bindings(
            self.dispatch.by_name, optimizers, {"model": model, "task": task, "update": update}
        )
        modes.start_training(model)
        roots = {**scored_objects(model, task, self.data), "update": update, **self.watchers}
        self.attributes = Attributes(roots, self.bindings.driven)
        self._set_up_data()

        # A resume is exact for what is named here, and for nothing else.
        shared: dict[str, Stateful] = {
            "scaler": self.step.scaler,
            "policies": self.dispatch,
            "progress": self.progress,
            "timing": self.timing,
            "probe": self.probe,
        }
        if self.recorder.is_on:
            shared["recorder"] = self.recorder
        if not self.step.is_plain:
            shared["update"] = update
        per_rank: dict[str, Stateful] = {
            "stream": self.streams["train"],
            "task": task,
            "random": Generators(self.parallel.device),
        }
        if processes.count > 1:
            per_rank["extra_state"] = ExtraState(model)
        if self.parallel.shards_gradients:  # DDP gives every process the first one's buffers; FSDP does not
            per_rank["buffers"] = Buffers(model, persistent_too=True)
        self.registry = Registry(
            model, optimizers, self.attributes, self.averages, shared, per_rank, self.parallel.device
        )

        self.total_steps = startup.count_steps(
            self.streams["train"], self.epoch_limit, self.max_steps, self.steps_per_epoch, self.accumulate
        )
        for optimizer in optimizers.values():
            optimizer.scheduler.plan(self.total_steps)
        self.test_metrics: dict[str, float] = {}
        self.tested_step: int | None = None  # whose weights those are of
        self.step_tags: set[str] = set()  # those of validations by step
        self._copier, self.is_saving = Copier(), False
        self._saved_position: tuple[Any, ...] | None = None
        self.before_saving: Callable[[], None] = lambda: None
        self.at_pause: Callable[[], None] = lambda: None  # once `until` is reached and saved
        self.last_saved: State | None = None
        self.failed_between_steps = False  # an error has left the state that of a whole step
        if processes.count > 1:
            seed_everything(derive_seed(self.seed, "rank", processes.rank))

    # The loop

    def run(self, until: int | None = None, validated: bool = True) -> Outcome | None:
        """Trains from the present state to the end of the run; or, returning None, until that step is done.

        A step is done once the validations that it makes due are, unless `validated` is false.
        Whatever tells the policies something ends with `requests.agree()`, which sets the flags read here.
        """
        progress, requests = self.progress, self.requests
        while not self.at_limit() and (progress.step != until or (validated and progress.validation_due)):
            if not progress.validation_due:  # already due only if a signal cut it off
                verdict = self._train_step()
                if verdict.action == "rollback":
                    self._roll_back()
                    continue
                if verdict.action == "diverge":
                    return Outcome("diverged", verdict.reason)
            if progress.validation_due and not requests.pause and (validated or progress.step != until):
                if not self.weights_are_finite():
                    return Outcome("diverged", f"the weights overflowed by step {progress.step}")
                self._validate_what_is_due()
            if requests.pause:
                self.save()
                return requests.pause
            if self.at_limit():
                break
            if requests.save:
                self.save()
            elif self.is_saving and self._copier.is_new:  # not sooner: a step makes the optimizers' state
                self._copier.reserve(self._state_to_copy())
            self.recorder.snapshot_if_due(progress.step, self._state_to_copy)
        return None if progress.step == until else self._finish()

    def advance(self) -> Verdict | None:
        """For a loop of the caller's: one step, or the validation that is due. A verdict means that it was abandoned."""
        if self.progress.validation_due:
            self._validate_what_is_due()
        elif not self.at_limit() and (verdict := self._train_step()).abandons_step:
            return verdict
        return None

    def at_limit(self) -> bool:
        progress = self.progress
        return (
            progress.stop_reason is not None
            or progress.step >= (self.max_steps or math.inf)
            or progress.epoch >= (self.epoch_limit or math.inf)
        ) and not progress.validation_due

    # A step

    def _train_step(self) -> Verdict:
        progress, rollbacks, started = self.progress, self.recorder.rollbacks, perf_counter()
        batches, number = self.begin_step(), progress.step + 1
        if rollbacks.skips(number):
            self.parallel.task.reset()
            self.step.schedule()
            self._pass_over(number)
        else:
            verdict = self.step.run(number, batches, self.judge_gradients, rollbacks.lr_scale(number))
            if verdict.abandons_step:
                self._log_step()
                return verdict
            if not self.step.results:  # its batches had no label
                self._pass_over(number)
            elif (afterwards := self._report_step(verdict)).abandons_step:
                return afterwards
        progress.step += 1
        progress.epoch_steps += 1
        progress.step_metrics = {}
        if self.validate_every and number % self.validate_every == 0:
            progress.step_validation_due = True
        if self.checkpoints.is_due(number):
            self.requests.queue.append(Save())
        ends_epoch = (
            progress.epoch_steps >= self.steps_per_epoch if self.steps_per_epoch else batches[-1].last
        )
        if ends_epoch:
            progress.phase = "validate"
            self._emit_validation_started()
        self.requests.agree()
        self.timing.train += perf_counter() - started
        return ACCEPT

    def _pass_over(self, number: int) -> None:
        self.requests.agree(in_step=True)  # objections to a step that is not taken
        self.metrics_log.write("step", number, self.progress.epoch, {"train/skipped_step": 1.0})

    def begin_step(self) -> list[Batch]:
        """Begins an epoch if one is due, fetches the step's batches, and tells the policies."""
        progress = self.progress
        if progress.phase == "between":
            progress.begin_epoch()
            self.step.whole_metrics.reset()
            self.apply_value_policies()
            self.dispatch.emit("epoch_started", EpochStarted(progress.step, progress.epoch), progress.scalars)
        self._step_began, batches = perf_counter(), self._fetch()
        self._step_fetched = perf_counter()
        self._step_scalars: dict[str, Any] = {}
        if self.bindings.by_step:
            self.bindings.drive(progress.epoch, progress.step + 1, self.bindings.by_step)
        self.dispatch.emit(
            "step_started", StepStarted(progress.step + 1, progress.epoch), self._step_scalars, "_step"
        )
        return batches

    def _fetch(self) -> list[Batch]:
        stream, processes = self.streams["train"], self.parallel.processes
        position, failure = stream.position(), None
        try:
            batches = [next(stream)]
            while len(batches) < self.accumulate and (self.steps_per_epoch or not batches[-1].last):
                batches.append(next(stream))
        except Exception as error:
            failure = error
        if processes.any(failure is not None) if processes.count > 1 else failure:
            stream.load_state_dict(position)
            # Not if the epoch has been announced, or the half-read batch may have moved a dataset's attributes.
            has_moved = any(one.path.startswith("data.") for one in self.attributes.lasting_changes())
            self.failed_between_steps = self.progress.epoch_steps > 0 and not processes.any(has_moved)
            processes.raise_together(failure)
        return batches

    def judge_gradients(self, result: StepResult) -> Verdict:
        """`Step` asks this before it lets gradients reach the weights."""
        progress = self.progress
        event = GradientsReady(
            progress.step + 1,
            progress.epoch,
            result.loss,
            result.grad_norm,
            result.sums["count"],
            result.overflow,
            result.optimizers[0],
        )
        self.dispatch.emit("gradients_ready", event, self._step_scalars, "_step")
        return self._judge(updated=False)

    def _judge(self, updated: bool) -> Verdict:
        objections, step = self.requests.agree(in_step=True), self.step
        if not objections and (updated or step.judged[-1].is_finite):
            return ACCEPT
        evidence = Evidence(
            step.number, self.progress.epoch, step.batches, step.judged[-1], len(step.judged) - 1, updated
        )
        verdict = self.recorder.judge(objections, evidence)
        if verdict.action == "stop":
            self.requests.stop(verdict.reason)
        return verdict

    def _report_step(self, verdict: Verdict) -> Verdict:
        """Tells the policies, which may still object, and the log what came of the step."""
        progress, step, number = self.progress, self.step, self.step.number
        self.timing.batch += self._step_fetched - self._step_began
        self.timing.step += perf_counter() - self._step_fetched
        result = step.results.get(MAIN) or next(iter(step.results.values()))
        rates = step.turns[MAIN].rates if MAIN in step.turns else None
        lr = rates[""] if rates else None
        updated = lr is not None or any(turn.rates for turn in step.turns.values())
        if lr is not None:
            progress.lr = lr / step.batch_scale
        if not verdict.drops_update:  # a dropped step keeps its number, but has no part in the epoch's means
            progress.add(step.results)
        self.recorder.history.append(StepLine(number, result.loss, lr, result.grad_norm))
        logged = number % self.log_every == 0 or verdict.action != "accept"
        parts = result.parts if result.outputs[0].parts else {}
        event = StepFinished(
            number,
            progress.epoch,
            result.loss,
            parts,
            lr or 0.0,
            updated,
            logged,
            self.recorder.ring.bytes,
        )
        self.dispatch.emit("step_finished", event, self._step_scalars, "_step")
        if logged:
            self._log_step()
        elif self.optimizers:  # an optimizer whose turns fall between the logged steps must still be seen
            progress.unlogged |= apart(tags.step_values(step))[0]
        return self._judge(updated=True)

    def _log_step(self) -> None:
        progress = self.progress
        line, progress.unlogged = self._step_scalars | progress.unlogged | tags.step_values(self.step), {}
        if self.step.was_dropped:
            line["train/skipped_step"] = 1.0
        line |= {f"policy/{name}_step": self.bindings.values[name] for name in self.bindings.by_step}
        line["time/step"] = perf_counter() - self._step_began
        self.metrics_log.write("step", self.step.number, progress.epoch, line)

    def apply_value_policies(self) -> None:
        """Puts every value policy's value in force, as a new epoch or a restored state needs."""
        self.bindings.drive(self.progress.latest_epoch, max(1, self.progress.step))

    # Validation

    def _emit_validation_started(self) -> None:
        progress = self.progress
        synchronize(self.parallel.device)
        event = ValidationStarted(progress.step, progress.epoch, tuple(progress.losses))
        self.dispatch.emit("validation_started", event, progress.scalars)

    def weights_are_finite(self) -> bool:
        weights = filterfalse(self.frozen.holds, self.parallel.model.parameters())
        finite = all(local_part(weight).isfinite().all() for weight in weights)
        return not self.parallel.processes.any(not finite)

    def validate_now(self, by_step: bool = False) -> Evaluation | None:
        """None if a signal cut it off; a resume then begins it again."""
        started = perf_counter()
        try:
            with self.parallel.processes.failing_together():
                evaluation = self.validation.run(self.signals.any, by_step)
        except Exception:
            self.failed_between_steps = True
            raise
        self.timing.validation += perf_counter() - started
        if evaluation is None:
            self.requests.agree()
        return evaluation

    def _emit_evaluating(self, by_step: bool) -> dict[str, Any]:
        progress, parallel, values = self.progress, self.parallel, dict[str, Any]()
        event = Evaluating(progress.step, progress.epoch, parallel.model, parallel.task, by_step)
        self.dispatch.emit("while_evaluating", event, values, "_step" if by_step else "")
        return values

    def _validate_what_is_due(self) -> None:
        if self.progress.step_validation_due:
            self._validate_step()
        if self.progress.phase == "validate" and not self.requests.pause:
            self._end_epoch()

    def _validate_step(self) -> None:
        progress, checkpoints = self.progress, self.checkpoints
        if (evaluation := self.validate_now(by_step=True)) is None:
            return
        progress.step_validation_due, line = False, evaluation.metrics
        if not line:  # a resume has turned validation off
            return
        self.dispatch.emit(
            "step_validated", StepValidated(progress.step, progress.epoch, dict(line)), line, "_step"
        )
        self.metrics_log.write("step", progress.step, progress.epoch, {**evaluation.media, **line})
        progress.step_metrics = line = apart(line)[0]
        for optimizer in self.all_optimizers.values():
            optimizer.scheduler.step_validated(line)
        progress.best = checkpoints.criterion.best_with(progress.best, line, progress.step)
        if self.parallel.processes.is_main and checkpoints.is_among_best(progress.epoch, progress.step, line):
            self.requests.queue.append(Save())
        self.requests.agree()

    def _end_epoch(self) -> None:
        progress, checkpoints = self.progress, self.checkpoints
        # Sampling may hang or take the process with it, and the epoch's work must outlast that.
        if self.validation.writes_samples and self.parallel.processes.any(checkpoints.has_much_to_lose()):
            self.save()
            checkpoints.wait()
        if (evaluation := self.validate_now()) is None:
            return
        evaluation.metrics.update(self.all_optimizers.watch(evaluation.metrics))
        report_epoch(self, evaluation)
        for optimizer in self.all_optimizers.values():
            optimizer.scheduler.epoch_finished(progress.metrics)
        progress.best = checkpoints.criterion.best_with(progress.best, progress.metrics, progress.step)
        if self.parallel.processes.is_main and checkpoints.is_due_after_epoch(
            progress.epoch, progress.step, progress.metrics
        ):
            self.requests.queue.append(Save())
        progress.epoch, progress.phase, progress.scalars = progress.epoch + 1, "between", {}
        self.timing.reset()
        self.requests.agree()

    def averages(self) -> Mapping[Tensor, Tensor]:
        return self._averages.weights()

    @property
    def best(self) -> Best | None:
        """A validation that cut an epoch short counts only here: `progress.best` is over whole epochs."""
        progress = self.progress
        provisional = progress.metrics if progress.is_cut_short else {}
        return self.checkpoints.criterion.best_with(progress.best, provisional, progress.step)

    # Saving and restoring

    def _state_to_copy(self) -> State:
        return self.frozen.set_apart(self.registry.state_dict())

    def save(self) -> None:
        """Waits only for a copy in memory. It does nothing outside `fit`, or if nothing has changed."""
        started, progress, self.requests.save = perf_counter(), self.progress, False
        self.checkpoints.check_folder()  # also waits until the copier's buffers are free
        if not self.is_saving or self._saved_position == progress.position:
            return
        statistics = self._averages.statistics_to_save(progress.step)
        state = self._state_to_copy()
        state["shared"]["averages"] |= statistics
        self.last_saved = state = self._copier.copy(state)
        state["shared"]["revision"] = self.revision
        rollback_steps = self.recorder.add_to_checkpoint(state, progress.step)
        summary = {
            "step": progress.step,
            "epoch": progress.latest_epoch,
            "metrics": progress.metrics_now,
            "cut_short": progress.is_cut_short,
            "validation_due": progress.validation_due,
            "best": self.best,
            "attributes": self.bindings.attributes(),
        }
        self.before_saving()
        self.checkpoints.save(state, summary, self.metrics_log.sync, rollback_steps)
        self._saved_position = progress.position
        self.timing.checkpoint += perf_counter() - started

    def restore(self, state: State) -> None:
        """With `run`, this is all there is to a resume, a rollback, a replay, a branch and a verification."""
        self.registry.load_state_dict(state)
        self._averages.forget()
        self.apply_value_policies()
        # After a resume has changed the criterion, or withdrawn scores, only the kept checkpoints can compete.
        ranking = str(self.checkpoints.criterion)
        if self.progress.ranking != ranking or is_withdrawn(self.progress.best, self.checkpoints.folder):
            self.progress.ranking, self.progress.best = ranking, self.checkpoints.best_record()
        if self.progress.step <= read_rescored(self.checkpoints.folder)["step"]:
            for watcher in self.watchers.values():
                if hasattr(watcher, "forget_scores"):
                    watcher.forget_scores()

    @property
    def watchers(self) -> dict[str, Any]:
        """Returns all that may read a validation's scores, by key in the config."""
        optimizers = self.all_optimizers
        return optimizers.by_key("optimizer") | optimizers.by_key("scheduler") | startup.by_key(self.policies)

    def load(self, saved: State) -> None:
        """Restores a state from disk."""
        state = own_part(saved, self.parallel.processes)
        self.probe.is_distrusted |= state["shared"].get("revision") != self.revision
        self.restore(state)
        if "task" not in state["rank"]:  # what it carries was for batches of another size
            self.parallel.task.reset()
        self.recorder.take_from_checkpoint(
            state, same_config=state["shared"].get("revision") == self.revision
        )
        self._saved_position = self.progress.position

    def _roll_back(self) -> None:
        self.restore(self.recorder.roll_back(self.progress.step + 1))
        self.overwrite_folder()

    def overwrite_folder(self) -> None:
        """Makes the present state the folder's latest, whatever that held."""
        self.save_anew()  # first: until it has replaced the later checkpoints, a resume needs their metrics
        self.rewind_metrics()

    def save_anew(self) -> None:
        self._saved_position = None
        self.save()
        self.checkpoints.wait()

    def save_outside_fit(self) -> None:
        self.is_saving = True
        self.save_anew()
        self.is_saving = False

    def rewind_metrics(self) -> None:
        if self.is_saving and self.parallel.processes.is_main:
            self.checkpoints.wait()  # a save in hand syncs the files that this closes
            self.metrics_log.rewind(self.progress.has_logged, self.progress.step)

    # Before and after the loop

    def _set_up_data(self) -> None:
        every, batches, shard = self.validate_every, self.validation_batches, self.parallel.processes.shard
        splits = startup.validation_splits(
            self.data, self.validate, validate_every=every, validation_batches=batches
        )
        self.validate = bool(splits)
        self.streams = {split: self.data.stream(split, self.seed, shard) for split in ("train", *splits)}
        if self.debug == "overfit":
            self.streams["train"] = debugging.Repeated(self.streams["train"])
        self.evaluator = Evaluator(self.parallel, self.precision, self.metrics, self.attributes)
        self.probe = Probe(self.evaluator, self.data, self.seed)
        averagers = startup.find_averagers(self.all_optimizers, self.policies)
        self._averages = Averages(averagers, self.evaluator, self.streams["train"], self.frozen)
        self.validation = Validation(
            self.evaluator,
            self.probe,
            {split: self.streams[split] for split in splits},
            lambda: self._averages.with_statistics(self.progress.step),
            keep_arrays=any(policy.wants_arrays for policy in self.policies.values()),
            limits=batch_limits(every, batches, self.debug),
            samples=self.log_samples,
            tell_policies=self._emit_evaluating if self.dispatch.listen_to("while_evaluating") else None,
        )
        if self.debug:
            log.warning("This is a debug run: %s", debugging.NOTICES[self.debug])
        if self.debug == "quick" and every:
            self.validate_every = min(every, debugging.FEW)

    def prepare(self) -> None:
        """Loads the latest checkpoint and runs the start-up check. Mistakes show here, before any training."""
        if saved := self.checkpoints.load_latest():
            self.load(saved)
        self.check()

    def check(self) -> None:
        check_first_step(self)

    def reopen(self) -> None:
        """Takes back the ending of a loaded state, if the config now lets it go on."""
        progress = self.progress
        if progress.stop_revision != self.revision:
            progress.stop_reason = None
        if progress.is_cut_short and not self.at_limit():
            progress.metrics_step = -1  # the epoch goes on, and will get its line when it ends

    def fit(
        self, clock_start: float | None = None, until: int | None = None, validated: bool = True
    ) -> Outcome:
        """`run`, writing to the folder; at the run's end, the test of the best weights. Call `prepare` first."""
        progress, status = self.progress, "failed"
        self.reopen()
        self.is_saving = self.signals.deferring = True
        self.rewind_metrics()
        self.recorder.incidents = Incidents(self.checkpoints.folder, self.parallel.processes)
        try:
            self.start_policies(clock_start)
            try:
                outcome = self.run(until, validated) or self._pause_unless_over()
            except Exception as error:
                if not isinstance(error, WriteError | FolderLost):
                    save_last_whole_step(self, error)
                raise
            self.recorder.close_incident()
            self.checkpoints.wait()
            if outcome.status != "diverged":  # whose state is not worth saving
                self.checkpoints.check_folder()
                self.frozen.mend()
            tested = score_test_split(self) if outcome.status in FINISHED else {}
            if tested is None:
                self.requests.agree()
                outcome = self.requests.pause or outcome
            self.test_metrics = tested or {}
            status = outcome.status
            return outcome
        finally:
            self.dispatch.emit("run_finished", RunFinished(progress.step, progress.latest_epoch, status), {})
            self.metrics_log.trackers.close(status, self.final_metrics)

    @property
    def final_metrics(self) -> dict[str, float]:
        return self.progress.metrics | self.progress.step_metrics | self.test_metrics

    def start_policies(self, clock_start: float | None = None) -> None:
        """Tells the policies, and gives the recorder the state that this process starts from."""
        progress, parallel = self.progress, self.parallel
        event = RunStarted(
            progress.step,
            progress.epoch,
            self.total_steps,
            self.epoch_limit,
            self.checkpoints.folder.path,
            parallel.device,
            parallel.processes.is_main,
            clock_start,
        )
        # This event comes again at every resume.
        with generators_preserved(parallel.device), self.attributes.setting_up():
            self.dispatch.emit("run_started", event, progress.scalars)
        self.recorder.snapshot_if_due(progress.step, self._state_to_copy, first=True)

    def _pause_unless_over(self) -> Outcome:
        if self.at_limit():
            return self._finish()
        self.save()
        self.at_pause()
        return self.requests.pause or Outcome("paused")

    def _finish(self) -> Outcome:
        progress = self.progress
        if progress.phase == "train" and not progress.is_cut_short:
            self.cut_epoch_short()
        self.save()
        return self.requests.pause or Outcome(
            "completed" if progress.stop_reason is None else "stopped", progress.stop_reason
        )

    def cut_epoch_short(self) -> None:
        """Validates and reports, but teaches nothing to the optimizer, scheduler or policies.

        So a run that is extended from here ends like one that was never stopped.
        """
        progress = self.progress
        policies = copied(self.dispatch.state_dict(), "The state of policies")
        scalars, stop_reason = dict(progress.scalars), progress.stop_reason
        try:
            with generators_preserved(self.parallel.device), self.attributes.preserved():
                self._emit_validation_started()
                self.requests.agree()
                if evaluation := self.validate_now():
                    report_epoch(self, evaluation)
        finally:
            self.dispatch.load_state_dict(policies)
            self.requests.queue.clear()
            progress.scalars, progress.stop_reason = scalars, stop_reason

    def close(self) -> None:
        self.checkpoints.close()
        self.metrics_log.close()
        if self.parallel.processes.is_main:  # a start that was refused takes away only what it wrote
            remove_unused_frozen(self.checkpoints.folder, None if self.is_saving else self.frozen.written)
        for stream in self.streams.values():
            stream.close()
        if self.recorder.incidents:
            try:
                self.recorder.incidents.painter.close()
            except WriteError as error:  # a plot must not hide how the run has ended
                log.warning("An incident has no plot. %s", error)
