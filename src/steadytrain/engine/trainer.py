"""The loop: steps, validation, saving, stopping, and the final test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.contracts import (
    Data,
    Policy,
    RunFinished,
    RunStarted,
    Scheduler,
    Stateful,
)
from steadytrain.engine import startup
from steadytrain.engine.epochs import Epochs
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.final_test import test_best
from steadytrain.engine.hardware import Precision
from steadytrain.engine.hyperparameters import Hyperparameters
from steadytrain.engine.keeper import Keeper
from steadytrain.engine.learner import Learner
from steadytrain.engine.orders import Orders, Outcome
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.policies import Policies
from steadytrain.engine.progress import Progress, Timing
from steadytrain.engine.recorder import Ledger, Recorder
from steadytrain.engine.signals import Signals
from steadytrain.engine.state import Registry
from steadytrain.engine.stepper import Stepper, Upset
from steadytrain.randomness import Generators, derive_seed, generators_preserved, seed_everything
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.incidents import Incidents
from steadytrain.runs.metrics import MetricsLog
from steadytrain.values import Count, Natural, Positive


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
    log_every: Count = 50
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
        model, processes = self.parallel.model, self.parallel.processes
        self.validate = self.validate and "valid" in self.data.splits
        splits = ("train", "valid") if self.validate else ("train",)
        self.streams = {split: self.data.stream(split, self.seed, processes.shard) for split in splits}
        self.progress, self.timing, self.ledger = Progress(), Timing(), Ledger()
        self.dispatch = Policies(self.policies, processes)
        self.orders = Orders(self.dispatch, self.signals, self.progress, self.revision)
        self.hyperparameters = Hyperparameters(
            self.dispatch.by_name, self.optimizer, model, self.parallel.task
        )
        self.learner = Learner(self.parallel, self.precision, self.clip_norm, self.compile)
        self.evaluator = Evaluator(self.parallel, self.precision, self.metrics)
        self.metrics_log = MetricsLog(self.checkpoints.folder)
        self._averager = startup.find_averager(self.optimizer, self.policies)
        recording = startup.find_recording(self.policies)
        self.recorder = recording and Recorder(
            recording, self.parallel, Incidents(self.checkpoints.folder, processes)
        )
        self.registry = self._register_state()
        self._connect_parts()
        self.total_steps = startup.count_steps(
            self.streams["train"], self.max_epochs, self.max_steps, self.steps_per_epoch, self.accumulate
        )
        self.scheduler.plan(self.total_steps)
        self.test_metrics: dict[str, float] = {}
        model.train()
        if processes.count > 1:
            seed_everything(derive_seed(self.seed, "rank", processes.rank))

    def _register_state(self) -> Registry:
        shared: dict[str, Stateful] = {
            "hyperparameters": self.hyperparameters,
            "scheduler": self.scheduler,
            "scaler": self.learner.scaler,
            "policies": self.dispatch,
            "progress": self.progress,
            "timing": self.timing,
        }
        if self.recorder:
            shared["recorder"] = self.recorder
        per_rank: dict[str, Stateful] = {
            "stream": self.streams["train"],
            "task": self.parallel.task,
            "random": Generators(self.parallel.device),
        }
        return Registry(self.parallel.model, self.optimizer, self.averages, shared, per_rank)

    def _connect_parts(self) -> None:
        common: dict[str, Any] = {
            "recorder": self.recorder,
            "progress": self.progress,
            "timing": self.timing,
            "ledger": self.ledger,
            "hyperparameters": self.hyperparameters,
        }
        self.keeper = Keeper(
            registry=self.registry,
            checkpoints=self.checkpoints,
            metrics_log=self.metrics_log,
            revision=self.revision,
            **common,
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
        self.epochs = Epochs(
            stream=self.streams.get("valid"),
            evaluator=self.evaluator,
            averages=self.averages,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            keeper=self.keeper,
            orders=self.orders,
            sink=self.metrics_log,
        )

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
        tags = self.epochs.tags(startup.probe(self.parallel, self.learner, self.streams["train"]))
        watchers = {"optimizer": self.optimizer, "scheduler": self.scheduler, **startup.by_key(self.policies)}
        startup.check_watched(tags, watchers, self.checkpoints.metric, self.validate)

    def fit(self) -> Outcome:
        """Call `prepare` first."""
        progress, outcome = self.progress, Outcome("failed")
        if progress.stop_revision != self.revision:
            progress.stop_reason = None
        if progress.is_cut_short and not self.at_limit():
            progress.metrics_step = -1  # the epoch goes on, and will get its line when it ends
        self.keeper.rewind_metrics()
        if self.recorder and self.recorder.incidents:
            self.recorder.incidents.read_config()
        self.signals.deferring = True
        try:
            self.start_policies()
            self.keeper.remember(first=True)
            outcome = self._train()
            if self.recorder:
                self.recorder.close_incident()
            self.checkpoints.wait()
            if outcome.status != "diverged":  # whose state is not worth saving
                self.checkpoints.check_folder()
            if outcome.exit_code == 0:
                outcome = self._test() or outcome
            return outcome
        except BaseException:
            outcome = Outcome("failed")
            raise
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
        progress, orders = self.progress, self.orders
        while True:
            upset = self.advance()
            if upset and upset.verdict == "diverge":
                return Outcome("diverged", upset.reason)
            if upset:
                self.keeper.roll_back(upset.step)
                continue
            ending = self.at_limit()
            if ending and progress.phase == "train" and not progress.is_cut_short and not orders.interruption:
                self.epochs.cut_short()
            # Saving comes after the step's validation, and before any stop.
            if ending or orders.interruption or (orders.save and progress.phase != "validate"):
                self.keeper.save()
                orders.save = False
            if orders.interruption:
                return orders.interruption
            if ending:
                return (
                    Outcome("stopped", progress.stop_reason) if progress.stop_reason else Outcome("completed")
                )
            if progress.phase != "validate":
                self.keeper.remember()

    def advance(self) -> Upset | None:
        """Takes one step or ends one epoch, whichever is next."""
        if self.progress.phase == "validate":
            return self.epochs.end()
        if self.at_limit():
            return None
        started = perf_counter()
        self.epochs.begin_if_due()
        if upset := self.stepper.step():
            return upset
        self.orders.collect(save=self.checkpoints.is_due(self.progress.step))
        if self.progress.phase == "validate":
            self.epochs.announce_validation()
        self.timing.train += perf_counter() - started
        return None

    def at_limit(self) -> bool:
        progress = self.progress
        return progress.phase != "validate" and (
            progress.stop_reason is not None
            or progress.step >= (self.max_steps or math.inf)
            or progress.epoch >= (self.max_epochs or math.inf)
        )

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
            self.orders.collect()
            return self.orders.interruption
        self.test_metrics = metrics
        return None
