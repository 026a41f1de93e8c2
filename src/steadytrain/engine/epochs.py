"""The start and the end of an epoch: validation, the epoch's line, and what learns from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from time import perf_counter

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.contracts import (
    BatchStream,
    EpochFinished,
    EpochStarted,
    Scheduler,
    Sink,
    ValidationStarted,
    Watcher,
)
from steadytrain.engine import startup
from steadytrain.engine.evaluation import Evaluation, Evaluator, borrowed, mean_scalars
from steadytrain.engine.hardware import synchronize
from steadytrain.engine.keeper import Keeper
from steadytrain.engine.orders import Orders
from steadytrain.engine.stepper import Upset
from steadytrain.errors import UsageError
from steadytrain.randomness import generators_preserved
from steadytrain.runs.snapshots import snapshot
from steadytrain.tensors import local_part


@dataclass(kw_only=True)
class Epochs:
    stream: BatchStream | None  # of the validation split
    evaluator: Evaluator
    averages: Callable[[], Mapping[Tensor, Tensor]]
    optimizer: Optimizer
    scheduler: Scheduler
    keeper: Keeper
    orders: Orders
    sink: Sink

    def __post_init__(self) -> None:
        self._parallel, self._policies = self.evaluator.parallel, self.orders.policies
        self._progress, self._timing = self.keeper.progress, self.keeper.timing
        self._stream_start = self.stream.state_dict() if self.stream else {}

    def tags(self, sums: Mapping[str, float]) -> set[str]:
        """The tags that an epoch of such steps will have. It runs one validation batch to learn them."""
        tags = set(self._train_scalars(sums, 1.0))
        if self.stream:
            evaluation = self.evaluator.run("valid", islice(self.stream.one_pass(), 1), names_only=True)
            tags |= set(evaluation.metrics if evaluation else ())
        return tags

    def begin_if_due(self) -> None:
        progress = self._progress
        if progress.phase == "between":
            progress.begin_epoch()
            self.keeper.drive()
            self._policies.send(
                "epoch_started", EpochStarted(progress.step, progress.epoch), progress.scalars
            )

    def announce_validation(self) -> None:
        progress = self._progress
        synchronize(self._parallel.device)
        event = ValidationStarted(progress.step, progress.epoch, tuple(progress.losses))
        self._policies.send("validation_started", event, progress.scalars)
        self.orders.collect()

    def end(self) -> Upset | None:
        progress, processes = self._progress, self._parallel.processes
        finite = all(local_part(weight).isfinite().all() for weight in self._parallel.model.parameters())
        if processes.any(not finite):
            return Upset("diverge", progress.step, f"the weights overflowed by step {progress.step}")
        if (evaluation := self._validate()) is None:
            return None
        if isinstance(self.optimizer, Watcher):
            evaluation.metrics.update(self.optimizer.epoch_finished(evaluation.metrics))
        self._report(evaluation)
        self.scheduler.epoch_finished(progress.metrics)
        progress.best = self.keeper.best_with(progress.metrics, progress.step)
        due = processes.is_main and self.keeper.checkpoints.is_due_after_epoch(
            progress.epoch, progress.step, progress.metrics
        )
        progress.epoch, progress.phase, progress.scalars = progress.epoch + 1, "between", {}
        self._timing.reset()
        self.orders.collect(save=due)
        return None

    def cut_short(self) -> None:
        """Validates and reports, but teaches nothing to the optimizer, scheduler or policies.

        So a run that is extended from here ends like one that was never stopped.
        """
        progress = self._progress
        policies, scalars, stop_reason = (
            snapshot(self._policies.state_dict()),
            dict(progress.scalars),
            progress.stop_reason,
        )
        with generators_preserved(self._parallel.device):
            self.announce_validation()
            if evaluation := self._validate():
                self._report(evaluation)
        self._policies.load_state_dict(policies)
        self._policies.requests.clear()
        progress.scalars, progress.stop_reason = scalars, stop_reason

    def _validate(self) -> Evaluation | None:
        """None if a signal cut it off; a resume then begins it again."""
        if self.stream is None:
            return Evaluation({}, {})
        started = perf_counter()
        self.stream.load_state_dict(self._stream_start)
        keep_arrays = any(policy.wants_arrays for policy in self._policies.by_name.values())
        with borrowed(self.averages()):
            evaluation = self.evaluator.run(
                "valid", self.stream.one_pass(), keep_arrays=keep_arrays, should_stop=self.orders.signals.any
            )
        self._timing.validation += perf_counter() - started
        if evaluation is None:
            self.orders.collect()
        return evaluation

    def _train_scalars(self, sums: Mapping[str, float], seconds: float) -> dict[str, float]:
        counts_tokens = self._parallel.task.counts_tokens
        scalars = mean_scalars("train", sums, counts_tokens)
        scalars["speed/examples_per_second"] = sums.get("examples", 0.0) / seconds
        if counts_tokens:
            scalars["speed/tokens_per_second"] = sums.get("count", 0.0) / seconds
        return scalars | {
            f"policy/{name}": value for name, value in self.keeper.hyperparameters.values.items()
        }

    def _report(self, evaluation: Evaluation) -> None:
        progress, recorder, metric = self._progress, self.keeper.recorder, self.keeper.checkpoints.metric
        line = progress.scalars | self._train_scalars(progress.sums, self._timing.train) | evaluation.metrics
        if skipped := progress.epoch_steps - len(progress.losses):
            line["train/skipped_steps"] = float(skipped)
        line |= self._best_scalars(line)
        event = EpochFinished(
            step=progress.step,
            epoch=progress.epoch,
            train_losses=tuple(progress.losses),
            metrics=dict(line),
            timing=self._timing.scalars(progress.epoch_steps),
            lr=progress.lr,
            arrays=evaluation.arrays,
            recorder_bytes=recorder.bytes if recorder else 0,
        )
        added: dict[str, float] = {}
        self._policies.send("epoch_finished", event, added)
        for tag in added.keys() & line.keys() - progress.scalars.keys():
            raise UsageError(f"A policy logs '{tag}', which the run logs itself. Give it another name.")
        # Time and memory differ between processes, and any tag may decide what is best.
        line = self._parallel.processes.gather(line | added)[0]
        if metric not in line and not startup.is_left_to_watcher(metric, self.stream is not None):
            raise startup.not_logged("checkpoint.metric", metric, line)
        progress.metrics, progress.metrics_step = line | self._best_scalars(line), progress.step
        self.sink.write("epoch", progress.step, progress.epoch, progress.metrics)

    def _best_scalars(self, line: Mapping[str, float]) -> dict[str, float]:
        best = self.keeper.best_with(line, self._progress.step)
        if best is None or self.keeper.checkpoints.metric not in line:
            return {}
        return {"best/value": best["value"], "best/steps_since": float(self._progress.step - best["step"])}
