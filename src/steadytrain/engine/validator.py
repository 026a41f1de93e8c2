"""Validation: scores the weights on each validation set, logs the line, and tells those who watch the scores."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from steadytrain.boundary.media import apart
from steadytrain.contracts import (
    MAIN,
    Batch,
    BatchStream,
    Data,
    EpochFinished,
    Evaluating,
    Media,
    Save,
    Scalars,
    StepValidated,
    Task,
    Text,
    ValidationStarted,
)
from steadytrain.engine import tags
from steadytrain.engine.averages import Averages
from steadytrain.engine.bindings import Bindings
from steadytrain.engine.checkpointer import Checkpointer
from steadytrain.engine.config import TrainerConfig
from steadytrain.engine.evaluation import Evaluation, Evaluator, using_averages
from steadytrain.engine.optimizers import Optimizers
from steadytrain.engine.probe import Probe
from steadytrain.engine.requests import Policies, Requests
from steadytrain.engine.step import Step
from steadytrain.errors import UsageError, describe_error
from steadytrain.hardware.devices import synchronize
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.loggers.metrics import MetricsLog
from steadytrain.recorder.recorder import Recorder
from steadytrain.state import modes
from steadytrain.state.packing import copied
from steadytrain.state.train_state import TrainState

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Validates after each epoch, and after each step that `validate_every` names.

    Scoring leaves the weights, the random generators and the task's carried state as they were, so it affects
    training only through those who read the scores. Every process must call each method.
    """

    config: TrainerConfig
    data: Data
    seed: int
    _: KW_ONLY
    state: TrainState
    step: Step
    evaluator: Evaluator
    probe: Probe
    averages: Averages
    optimizers: Optimizers
    policies: Policies
    requests: Requests
    bindings: Bindings
    recorder: Recorder
    checkpointer: Checkpointer
    metrics_log: MetricsLog

    def __post_init__(self) -> None:
        self._progress, self._timing = self.state.progress, self.state.timing
        self._parallel, self._processes = self.evaluator.parallel, self.evaluator.parallel.processes
        self._checkpoints = self.checkpointer.checkpoints
        splits = _validation_splits(self.data, self.config)
        self.streams = {split: self.data.stream(split, self.seed, self._processes.shard) for split in splits}
        self._starts = {split: stream.state_dict() for split, stream in self.streams.items()}
        has_examples = type(self._parallel.task).examples_to_log is not Task.examples_to_log
        self._writes_samples = bool(has_examples and splits and self.config.log_samples)
        self._step_tags: set[str] = set()  # what a validation after a step logs
        self._has_warned_of_samples = False
        self.has_failed = False  # scoring has raised; the state is still a whole step's, and can be saved

    @property
    def is_on(self) -> bool:
        """Whether the run has a validation set, and `trainer.validate` is true."""
        return bool(self.streams)

    def rehearse(self) -> set[str]:
        """Checks and runs one batch of each validation set at start-up, and returns the tags that will be logged."""
        for split in self.streams:
            self.probe.check_evaluation(split, partial(self._rewound, split))
        passes = (
            self.evaluator.run(split, self._batches(split, 1), names_only=True) for split in self.streams
        )
        epoch_tags = {tag for evaluation in passes if evaluation for tag in evaluation.metrics}
        self._step_tags = set(map(tags.on_step_axis, epoch_tags)) if self.config.validate_every else set()
        return epoch_tags | self._step_tags

    # When the loop asks

    def announce(self) -> None:
        """Tells the policies that the epoch's training is over."""
        progress = self._progress
        synchronize(self._parallel.device)
        event = ValidationStarted(progress.step, progress.epoch, tuple(progress.losses))
        self.policies.emit("validation_started", event, progress.scalars)

    def run_what_is_due(self) -> None:
        """Runs the step's validation and then the epoch's. If a signal cuts one off, it stays due for the resume."""
        if self._progress.step_validation_due:
            self._after_step()
        if self._progress.phase == "validate" and not self.requests.pause:
            self._after_epoch()

    def _after_step(self) -> None:
        """Runs and logs a validation that `validate_every` has asked for, and asks to save a best score."""
        progress, checkpoints = self._progress, self._checkpoints
        if (evaluation := self.score(by_step=True)) is None:
            return
        progress.step_validation_due, line = False, evaluation.metrics
        if not line:  # A resume has turned validation off.
            return
        event = StepValidated(progress.step, progress.epoch, dict(line))
        self.policies.emit("step_validated", event, line, "_step")
        self.metrics_log.write("step", progress.step, progress.epoch, {**evaluation.media, **line})
        progress.step_metrics = line = apart(line)[0]
        for scheduled in self.optimizers.values():
            scheduled.scheduler.step_validated(line)
        progress.best = checkpoints.criterion.best_with(progress.best, line, progress.step)
        if self._processes.is_main and checkpoints.is_among_best(progress.epoch, progress.step, line):
            self.requests.ask(Save())
        self.requests.agree()

    def _after_epoch(self) -> None:
        """Validates, logs the epoch's line, shows it to the schedulers, asks to save if due, and ends the epoch."""
        progress, checkpoints = self._progress, self._checkpoints
        # Generating samples may hang or kill the process, so the epoch's work is saved first.
        if self._writes_samples and self._processes.any(checkpoints.has_much_to_lose()):
            self.checkpointer.save()
            checkpoints.wait()
        if (evaluation := self.score()) is None:
            return
        evaluation.metrics.update(self.optimizers.watch(evaluation.metrics))
        self._log_epoch(evaluation)
        for scheduled in self.optimizers.values():
            scheduled.scheduler.epoch_finished(progress.metrics)
        progress.best = checkpoints.criterion.best_with(progress.best, progress.metrics, progress.step)
        if self._processes.is_main and checkpoints.is_due_after_epoch(
            progress.epoch, progress.step, progress.metrics
        ):
            self.requests.ask(Save())
        progress.end_epoch()
        self._timing.reset()
        self.requests.agree()

    def cut_epoch_short(self) -> None:
        """Validates and logs an unfinished epoch, without changing the optimizer, the scheduler or the policies.

        A run that is extended from here therefore ends like one that was never stopped.
        """
        progress = self._progress
        policies = copied(self.policies.state_dict(), "The state of policies")
        scalars, stop_reason = dict(progress.scalars), progress.stop_reason
        try:
            with generators_preserved(self._parallel.device), self.state.attributes.preserved():
                self.announce()
                self.requests.agree()
                if evaluation := self.score():
                    self._log_epoch(evaluation)
        finally:
            self.policies.load_state_dict(policies)
            self.requests.queue.clear()
            progress.scalars, progress.stop_reason = scalars, stop_reason

    # Scoring

    def score(self, by_step: bool = False) -> Evaluation | None:
        """Scores the present weights, or their averages if there are any. Returns None if a signal cuts it off."""
        started = perf_counter()
        try:
            with self._processes.failing_together():
                evaluation = self._score_and_show(by_step)
        except Exception:
            self.has_failed = True
            raise
        self._timing.validation += perf_counter() - started
        if evaluation is None:
            self.requests.agree()
        return evaluation

    def _score_and_show(self, by_step: bool) -> Evaluation | None:
        """Scores with the averages in the model, and meanwhile writes the samples and emits `while_evaluating`."""
        progress, parallel = self._progress, self._parallel
        policies_look = self.policies.listen_to("while_evaluating")
        with using_averages(
            self.averages.with_statistics(progress.step) if self.is_on or policies_look else {}
        ):
            if (evaluation := self.score_as_loaded(by_step, self.requests.signals.any)) is None:
                return None
            shows_examples = self._writes_samples and (parallel.task.shows_examples_by_step or not by_step)
            samples = self._samples(by_step) if shows_examples else {}
            values: dict[str, Any] = {**samples, **evaluation.metrics, **evaluation.media}
            if policies_look:
                added: dict[str, Any] = {}
                event = Evaluating(progress.step, progress.epoch, parallel.model, parallel.task, by_step)
                with self.evaluator.isolated(), modes.evaluating(parallel.model):
                    self.policies.emit("while_evaluating", event, added, "_step" if by_step else "")
                tags.refuse_taken(added, apart(values)[0])
                # Any tag may decide what is best, so all processes take the first one's values.
                values |= self._processes.gather(added)[0]
        scalars, media = apart(values)
        return Evaluation(scalars, evaluation.arrays, media)

    def score_as_loaded(
        self, by_step: bool, should_stop: Callable[[], bool] = lambda: False
    ) -> Evaluation | None:
        """Scores the weights that are in the model on each validation set, without averages, samples or policies."""
        limit = self.config.batch_limits().get("step" if by_step else "epoch")
        wants_arrays = not by_step and any(policy.wants_arrays for policy in self.policies.by_name.values())
        tag_for = tags.on_step_axis if by_step else str  # `str` leaves an epoch's tags as they are
        total = Evaluation({}, {}, {})
        for split in self.streams:
            evaluation = self.evaluator.run(
                split,
                self._batches(split, limit),
                keep_arrays=wants_arrays and split == "valid",
                should_stop=should_stop,
            )
            if evaluation is None:
                return None
            # A metric that was 0 at start-up proved nothing, so the probe checks it once it has another value.
            self.probe.check_unproven(split, partial(self._rewound, split), evaluation.metrics)
            total.metrics.update({tag_for(tag): value for tag, value in evaluation.metrics.items()})
            total.media.update({tag_for(tag): value for tag, value in evaluation.media.items()})
            total.arrays.update(evaluation.arrays)
        return total

    def _samples(self, by_step: bool) -> dict[str, Media]:
        """Returns the task's example texts. They are on by default, so a failure warns and does not end the run."""
        model, task, text = self._parallel.model, self._parallel.task, ""
        with self.evaluator.leaving_attributes(), self.evaluator.isolated(), modes.evaluating(model):
            try:
                batch = self.evaluator.on_device(next(self._batches("valid", 1)))
                text = "\n\n".join(task.examples_to_log(model, batch, self.config.log_samples))
            except Exception as error:
                if not self._has_warned_of_samples:
                    log.warning("No samples are logged: %s", describe_error(error))
                self._has_warned_of_samples = True
        return {"val/samples_step" if by_step else "val/samples": Text(text)} if text else {}

    def _batches(self, split: str, limit: int | None) -> Iterator[Batch]:
        return islice(self._rewound(split).one_pass(), limit)

    def _rewound(self, split: str) -> BatchStream:
        self.streams[split].load_state_dict(self._starts[split])
        return self.streams[split]

    # An epoch's line

    def train_scalars(self, sums: Mapping[str, Scalars], seconds: float) -> dict[str, float]:
        """Returns the training half of an epoch's line, from each optimizer's sums."""
        means = tags.epoch_scalars(sums, seconds, self._parallel.task.counts_tokens)
        driven = {f"policy/{name}": value for name, value in self.bindings.values.items()}
        return means | self.step.whole_metrics.compute("train") | driven

    def _log_epoch(self, evaluation: Evaluation) -> None:
        """Emits `epoch_finished`, logs the epoch's line, and leaves it in `progress.metrics`."""
        progress, metric = self._progress, self._checkpoints.metric
        trained = self.train_scalars({MAIN: progress.sums, **progress.other_sums}, self._timing.train)
        line, media = apart(progress.scalars | trained | evaluation.metrics)
        if progress.skipped_steps:
            line["train/skipped_steps"] = float(progress.skipped_steps)
        line |= self._best_scalars(line)
        event = EpochFinished(
            step=progress.step,
            epoch=progress.epoch,
            train_losses=tuple(progress.losses),
            metrics=dict(line),
            timing=self._timing.scalars(progress.epoch_steps),
            lr=progress.lr,
            arrays=evaluation.arrays,
            recorder_bytes=self.recorder.ring.bytes,
        )
        replies: dict[str, Any] = {}
        self.policies.emit("epoch_finished", event, replies)
        tags.refuse_taken(replies, line.keys() - progress.scalars.keys())
        added, added_media = apart(replies)
        # Time and memory differ between processes, and any tag may decide what is best.
        line = self._processes.gather(line | added)[0]
        # A misspelt metric would leave the run without a best checkpoint. One that `steadytrain watch` logs is allowed.
        if metric not in {*line, *self._step_tags} and not tags.is_left_to_watch(metric, self.is_on):
            raise tags.not_logged("checkpoint.metric", metric, line)
        progress.metrics, progress.metrics_step = line | self._best_scalars(line), progress.step
        values = {**evaluation.media, **media, **added_media, **progress.metrics}
        self.metrics_log.write("epoch", progress.step, progress.epoch, values)

    def _best_scalars(self, line: Scalars) -> dict[str, float]:
        """Returns the best/* scalars as they stand with this line, or none if the ranking metric is not logged."""
        progress, checkpoints = self._progress, self._checkpoints
        best = checkpoints.criterion.best_with(progress.best, line, progress.step)
        if best is None or checkpoints.metric not in {*line, *self._step_tags}:
            return {}
        return {"best/value": best["value"], "best/steps_since": float(progress.step - best["step"])}


def _validation_splits(data: Data, config: TrainerConfig) -> list[str]:
    """Returns the splits to validate on, and refuses a setting that would do nothing without one."""
    splits = [split for split in data.splits if split.partition("_")[0] == "valid"]
    if splits and "valid" not in splits:
        raise UsageError("data.valid_sets are further validation sets: give data.valid first.")
    for key in ("validate_every", "validation_batches"):
        if getattr(config, key) and not (config.validate and splits):
            raise UsageError(f"trainer.{key} needs validation data and trainer.validate=true.")
    return splits if config.validate else []
