"""The loop: steps, validation, saving, stopping, and the final test."""

import logging
import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.contracts import (
    Averager,
    Data,
    EpochFinished,
    EpochStarted,
    Pause,
    Policy,
    RunFinished,
    RunStarted,
    Save,
    Scheduler,
    Stop,
    ValidationStarted,
    Watcher,
)
from steadytrain.engine import startup
from steadytrain.engine.evaluation import Evaluation, Evaluator, borrowed, mean_scalars
from steadytrain.engine.final_test import test_best
from steadytrain.engine.hardware import Precision, synchronize
from steadytrain.engine.hyperparameters import Hyperparameters
from steadytrain.engine.keeper import Keeper
from steadytrain.engine.learner import Learner
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.policies import Policies
from steadytrain.engine.progress import Progress, Timing
from steadytrain.engine.recorder import Ledger, Recorder
from steadytrain.engine.signals import Signals
from steadytrain.engine.state import Registry
from steadytrain.engine.stepper import Stepper, Upset
from steadytrain.errors import UsageError
from steadytrain.randomness import Generators, derive_seed, generators_preserved, seed_everything
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.incidents import Incidents
from steadytrain.runs.metrics import MetricsLog
from steadytrain.runs.snapshots import snapshot
from steadytrain.tensors import local_part
from steadytrain.values import Count, Natural, Positive

log = logging.getLogger(__name__)

_EXIT_CODES = {"completed": 0, "stopped": 0, "failed": 1, "diverged": 3, "interrupted": 75}


class Outcome(NamedTuple):
    status: str
    reason: str | None = None
    signal: int = 0

    @classmethod
    def of_signal(cls, number: int) -> "Outcome":
        return cls("interrupted", signal.Signals(number).name, number)

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else _EXIT_CODES[self.status]


@dataclass(kw_only=True)
class Trainer:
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

    # conf/train.yaml explains these.
    max_epochs: Count | None = None
    max_steps: Count | None = None
    steps_per_epoch: Count | None = None
    log_every: Count = 20
    accumulate: Count = 1
    clip_norm: Positive | None = None
    precision: Precision = "fp32"
    compile: bool = False
    validate: bool = True
    test: bool = True
    device: str = "auto"
    threads: Count | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        model, task, processes = self.parallel.model, self.parallel.task, self.parallel.processes
        self.validate = self.validate and "valid" in self.data.splits
        splits = ("train", "valid") if self.validate else ("train",)
        self.streams = {split: self.data.stream(split, self.seed, processes.shard) for split in splits}
        self._valid_start = self.streams["valid"].state_dict() if self.validate else {}
        self.progress, self.timing, self.ledger = Progress(), Timing(), Ledger()
        self.dispatch = Policies(self.policies, processes)
        self.hyperparameters = Hyperparameters(self.dispatch.by_name, self.optimizer, model, task)
        self.learner = Learner(self.parallel, self.precision, self.clip_norm, self.compile)
        self.evaluator = Evaluator(self.parallel, self.precision, self.metrics)
        self.metrics_log = MetricsLog(self.checkpoints.folder)
        roles = {
            "optimizer": self.optimizer,
            **{f"policy.{name}": one for name, one in self.policies.items()},
        }
        self._averager = startup.only_one(
            "average the weights", {key: one for key, one in roles.items() if isinstance(one, Averager)}
        )
        recording = startup.only_one(
            "set up the recorder",
            {key: one.recording for key, one in roles.items() if isinstance(one, Policy) and one.recording},
        )
        self.recorder = recording and Recorder(
            recording, self.parallel, Incidents(self.checkpoints.folder, processes)
        )
        shared: dict[str, Any] = {
            "hyperparameters": self.hyperparameters,
            "scheduler": self.scheduler,
            "scaler": self.learner.scaler,
            "policies": self.dispatch,
            "progress": self.progress,
            "timing": self.timing,
            **({"recorder": self.recorder} if self.recorder else {}),
        }
        per_rank: dict[str, Any] = {
            "stream": self.streams["train"],
            "task": task,
            "random": Generators(self.parallel.device),
        }
        self.registry = Registry(model, self.optimizer, self.averages, shared, per_rank)
        common: dict[str, Any] = {
            "recorder": self.recorder,
            "progress": self.progress,
            "timing": self.timing,
            "ledger": self.ledger,
            "hyperparameters": self.hyperparameters,
        }
        self.keeper = Keeper(
            registry=self.registry, checkpoints=self.checkpoints, metrics_log=self.metrics_log, **common
        )
        self.stepper = Stepper(
            stream=self.streams["train"],
            learner=self.learner,
            scheduler=self.scheduler,
            policies=self.dispatch,
            sink=self.metrics_log,
            accumulate=self.accumulate,
            steps_per_epoch=self.steps_per_epoch,
            log_every=self.log_every,
            **common,
        )
        self.total_steps = startup.count_steps(
            self.streams["train"], self.max_epochs, self.max_steps, self.steps_per_epoch, self.accumulate
        )
        self.scheduler.plan(self.total_steps)
        self.test_metrics: dict[str, float] = {}
        self._interruption: Outcome | None = None
        self._save_wanted = False
        model.train()
        if processes.count > 1:
            seed_everything(derive_seed(self.seed, "rank", processes.rank))

    def averages(self) -> Mapping[Tensor, Tensor]:
        return self._averager.averages() if self._averager else {}

    def prepare(self) -> None:
        """Loads the latest checkpoint and runs the start-up check. Mistakes show here, before any training."""
        if saved := self.checkpoints.load_latest():
            self.keeper.load(saved)
        self.check()

    def check(self) -> None:
        """One train and one validation batch, which leave no trace."""
        self.keeper.drive()
        sums = startup.probe(self.parallel, self.learner, self.streams["train"])
        tags = {*mean_scalars("train", sums, self.parallel.task.counts_tokens), *self._speeds(sums, 1.0)}
        tags |= {f"policy/{name}" for name in self.hyperparameters.names}
        if self.validate:
            evaluation = self.evaluator.run(
                "valid", islice(self.streams["valid"].one_pass(), 1), names_only=True
            )
            tags |= set(evaluation.metrics if evaluation else ())
        watchers = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        watchers |= {f"policy.{name}": policy for name, policy in self.policies.items()}
        startup.check_watched(tags, watchers, self.checkpoints.metric, self.validate)

    def fit(self) -> Outcome:
        """Call `prepare` first."""
        progress, outcome = self.progress, Outcome("failed")
        if progress.stop_revision != self.revision:
            progress.stop_reason = None
        if progress.is_cut_short and not self.at_limit():
            progress.metrics_step = -1  # the epoch goes on, and will get its line when it ends
        self.keeper.rewind_metrics()
        self.signals.deferring = True
        try:
            self.start_policies()
            self.keeper.remember(first=True)
            outcome = self._train()
            if self.recorder:
                self.recorder.close_incident()
            self.checkpoints.wait()
            if outcome.exit_code == 0:
                outcome = self._test() or outcome
            return outcome
        finally:
            self.dispatch.send(
                "run_finished", RunFinished(progress.step, progress.latest_epoch, outcome.status), {}
            )

    def close(self) -> None:
        self.checkpoints.close()
        self.metrics_log.close()
        for stream in self.streams.values():
            stream.close()

    def start_policies(self) -> None:
        progress, parallel = self.progress, self.parallel
        event = RunStarted(
            progress.step,
            progress.epoch,
            self.total_steps,
            self.max_epochs,
            self.checkpoints.folder.path,
            parallel.device,
            parallel.processes.is_main,
        )
        with generators_preserved(parallel.device):  # this event comes again at every resume
            self.dispatch.send("run_started", event, progress.scalars)

    def _train(self) -> Outcome:
        progress = self.progress
        while True:
            upset = self.advance()
            if upset and upset.verdict == "diverge":
                return Outcome("diverged", upset.reason)
            if upset:
                self.keeper.roll_back(upset.step)
                continue
            ending = self.at_limit()
            if ending and progress.phase == "train" and not progress.is_cut_short and not self._interruption:
                self._cut_epoch_short()
            # Saving comes after the step's validation, and before any stop.
            if ending or self._interruption or (self._save_wanted and progress.phase != "validate"):
                self.keeper.save()
                self._save_wanted = False
            if self._interruption:
                return self._interruption
            if ending:
                return (
                    Outcome("stopped", progress.stop_reason) if progress.stop_reason else Outcome("completed")
                )
            if progress.phase != "validate":
                self.keeper.remember()

    def advance(self) -> Upset | None:
        """Takes one step or ends one epoch, whichever is next."""
        if self.progress.phase == "validate":
            return self._end_epoch()
        if self.at_limit():
            return None
        started = perf_counter()
        self.begin_epoch_if_due()
        if upset := self.stepper.step():
            return upset
        if self.checkpoints.is_due(self.progress.step):
            self.dispatch.requests.append(Save())
        self._take_requests()
        if self.progress.phase == "validate":
            self._announce_validation()
        self.timing.train += perf_counter() - started
        return None

    def begin_epoch_if_due(self) -> None:
        progress = self.progress
        if progress.phase == "between":
            progress.begin_epoch()
            self.keeper.drive()
            self.dispatch.send("epoch_started", EpochStarted(progress.step, progress.epoch), progress.scalars)

    def at_limit(self) -> bool:
        progress = self.progress
        return progress.phase != "validate" and (
            progress.stop_reason is not None
            or progress.step >= (self.max_steps or math.inf)
            or progress.epoch >= (self.max_epochs or math.inf)
        )

    def _take_requests(self) -> None:
        if self.signals.received:
            self.dispatch.requests.append(Outcome.of_signal(self.signals.received[0]))
        for request in self.dispatch.agreed_requests():
            if isinstance(request, Save):
                self._save_wanted = True
            elif isinstance(request, Stop):
                self.progress.stop_reason = self.progress.stop_reason or request.reason
                self.progress.stop_revision = self.revision
            elif isinstance(request, Pause | Outcome):
                paused = Outcome("interrupted", request.reason)
                self._interruption = self._interruption or (
                    request if isinstance(request, Outcome) else paused
                )
            else:
                raise UsageError(f"A policy may ask for {type(request).__name__} only during a step.")

    def _announce_validation(self) -> None:
        progress = self.progress
        synchronize(self.parallel.device)
        event = ValidationStarted(progress.step, progress.epoch, tuple(progress.losses))
        self.dispatch.send("validation_started", event, progress.scalars)
        self._take_requests()

    def _end_epoch(self) -> Upset | None:
        progress = self.progress
        finite = all(local_part(weight).isfinite().all() for weight in self.parallel.model.parameters())
        if self.parallel.processes.any(not finite):
            return Upset("diverge", progress.step, f"the weights overflowed by step {progress.step}")
        if (evaluation := self._validate()) is None:
            return None
        if isinstance(self.optimizer, Watcher):
            evaluation.metrics.update(self.optimizer.epoch_finished(evaluation.metrics))
        self._report(evaluation)
        self.scheduler.epoch_finished(progress.metrics)
        progress.best = self.keeper.best_with(progress.metrics, progress.step)
        due = self.parallel.processes.is_main and self.checkpoints.is_due_after_epoch(
            progress.epoch, progress.step, progress.metrics
        )
        self.dispatch.requests += [Save()] if due else []
        progress.epoch, progress.phase, progress.scalars = progress.epoch + 1, "between", {}
        self.timing.reset()
        self._take_requests()
        return None

    def _cut_epoch_short(self) -> None:
        """Validates and reports, but teaches nothing to the optimizer, scheduler or policies.

        So a run that is extended from here ends like one that was never stopped.
        """
        policies, scalars = snapshot(self.dispatch.state_dict()), dict(self.progress.scalars)
        stop_reason = self.progress.stop_reason
        with generators_preserved(self.parallel.device):
            self._announce_validation()
            if evaluation := self._validate():
                self._report(evaluation)
        self.dispatch.load_state_dict(policies)
        self.dispatch.requests.clear()
        self.progress.scalars, self.progress.stop_reason = scalars, stop_reason

    def _validate(self) -> Evaluation | None:
        """None if a signal cut it off; a resume then begins it again."""
        if not self.validate:
            return Evaluation({}, {})
        started, stream = perf_counter(), self.streams["valid"]
        stream.load_state_dict(self._valid_start)
        keep_arrays = any(policy.wants_arrays for policy in self.policies.values())
        with borrowed(self.averages()):
            evaluation = self.evaluator.run(
                "valid", stream.one_pass(), keep_arrays=keep_arrays, should_stop=self.signals.any
            )
        self.timing.validation += perf_counter() - started
        if evaluation is None:
            self._take_requests()
        return evaluation

    def _speeds(self, sums: Mapping[str, float], seconds: float) -> dict[str, float]:
        speeds = {"speed/examples_per_second": sums.get("examples", 0.0) / seconds}
        if self.parallel.task.counts_tokens:
            speeds["speed/tokens_per_second"] = sums.get("count", 0.0) / seconds
        return speeds

    def _report(self, evaluation: Evaluation) -> None:
        progress = self.progress
        line = mean_scalars("train", progress.sums, self.parallel.task.counts_tokens)
        line |= evaluation.metrics | progress.scalars | self._speeds(progress.sums, self.timing.train)
        line |= {f"policy/{name}": value for name, value in self.hyperparameters.values.items()}
        if skipped := progress.epoch_steps - len(progress.losses):
            line["train/skipped_steps"] = float(skipped)
        self._note_best(line)
        timing, held = self.timing.scalars(progress.epoch_steps), self.recorder.bytes if self.recorder else 0
        event = EpochFinished(
            progress.step,
            progress.epoch,
            tuple(progress.losses),
            dict(line),
            timing,
            progress.lr,
            evaluation.arrays,
            held,
        )
        self.dispatch.send("epoch_finished", event, line)
        # Time and memory differ between processes, and any tag may decide what is best.
        line = self.parallel.processes.gather(line)[0]
        if self.checkpoints.metric not in line and not startup.is_left_to_watcher(
            self.checkpoints.metric, self.validate
        ):
            raise startup.not_logged("checkpoint.metric", self.checkpoints.metric, line)
        self._note_best(line)
        progress.metrics, progress.metrics_step = line, progress.step
        self.metrics_log.write("epoch", progress.step, progress.epoch, line)

    def _note_best(self, line: dict[str, float]) -> None:
        best = self.keeper.best_with(line, self.progress.step)
        if best and self.checkpoints.metric in line:
            line |= {
                "best/value": best["value"],
                "best/steps_since": float(self.progress.step - best["step"]),
            }

    def _test(self) -> Outcome | None:
        """Returns an outcome only if a signal cut it off."""
        wanted = self.test and "test" in self.data.splits
        if wanted:
            self.streams["test"] = self.data.stream("test", self.seed, self.parallel.processes.shard)
        metrics = test_best(
            self.checkpoints,
            self.registry,
            self.evaluator,
            self.streams.get("test"),
            self.signals,
            wait_for_watcher=not self.validate,
        )
        if metrics is None:
            self._take_requests()
            return self._interruption
        self.test_metrics = metrics
        return None
