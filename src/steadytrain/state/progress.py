"""Where a run stands: its step and epoch, the sums of the epoch in hand, and where its time has gone."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from steadytrain.boundary.media import from_plain, to_plain
from steadytrain.contracts import MAIN, State, StepResult
from steadytrain.contracts.metrics import is_step_tag


@dataclass
class Progress:
    """Where a run stands, and the sums of the epoch in hand. The fields are part of the disk format.

    An epoch goes from "between" to "train" at its first step, to "validate" after its last, and back once its
    line is logged. A run can be saved in each phase, and also while a validation by step is due.
    """

    step: int = 0  # steps finished
    epoch: int = 0  # the current epoch, or between epochs the next
    phase: Literal["between", "train", "validate"] = "between"
    epoch_steps: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    scalars: dict[str, Any] = field(default_factory=dict)  # from policies, for the epoch's line; media too
    lr: float = 0.0  # of the latest update, apart from its batch's own scale
    best: Any = None  # the `Best` over whole epochs, if there is one
    ranking: str = ""  # the mode and metric that chose `best`
    metrics: dict[str, float] = field(default_factory=dict)  # the latest epoch line
    metrics_step: int = -1
    stop_reason: str | None = None
    stop_revision: int = 0  # a stop holds until the config changes
    # Older states lack the rest.
    other_sums: dict[str, dict[str, float]] = field(default_factory=dict)  # by name in `optimizers`
    steps_without_main: int = 0  # in which only other optimizers had a turn
    unlogged: dict[str, float] = field(default_factory=dict)  # their scalars since the last step line
    step_validation_due: bool = False
    step_metrics: dict[str, float] = field(default_factory=dict)  # of this step's validation, if it had one

    @property
    def is_cut_short(self) -> bool:
        """Whether this step was validated in mid-epoch, because the run was ending."""
        return self.phase == "train" and self.metrics_step == self.step

    @property
    def latest_epoch(self) -> int:
        """The current epoch, or between epochs the one that has just ended."""
        return max(0, self.epoch - (self.phase == "between"))

    @property
    def validation_due(self) -> bool:
        """Whether the step's or the epoch's validation has yet to run."""
        return self.step_validation_due or self.phase == "validate"

    @property
    def metrics_now(self) -> dict[str, float]:
        """The metrics that were logged for the present weights. It is empty if they have not been validated."""
        return (self.metrics if self.metrics_step == self.step else {}) | self.step_metrics

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The latest epoch's line, with this step's validation if it had one."""
        return self.metrics | self.step_metrics

    @property
    def position(self) -> tuple[Any, ...]:
        """A key for how far the run has come. Two states of one run at the same position are the same."""
        return self.step, self.phase, self.step_validation_due, self.metrics_step, self.stop_reason

    def has_logged(self, line: Mapping[str, Any]) -> bool:
        """Returns whether a line of metrics.jsonl belongs to the past of this state."""
        if self.step_validation_due and line["step"] == self.step and _is_of_step_validation(line):
            return False
        return line["step"] <= self.step and (
            line["axis"] == "step" or line["epoch"] < self.epoch + self.is_cut_short
        )

    def begin_epoch(self) -> None:
        """Enters the "train" phase, with the epoch's sums at zero."""
        self.phase, self.epoch_steps, self.sums, self.losses = "train", 0, {}, array("d")
        self.other_sums, self.steps_without_main = {}, 0

    def end_step(self, validate: bool) -> None:
        """Counts a finished step, after which `validate` makes a validation due."""
        self.step += 1
        self.epoch_steps += 1
        self.step_metrics, self.step_validation_due = {}, validate

    def end_epoch(self) -> None:
        """Counts an epoch whose line has been logged."""
        self.epoch, self.phase, self.scalars = self.epoch + 1, "between", {}

    def reopen_epoch(self) -> None:
        """Lets an epoch that was cut short go on. It gets its line when it ends."""
        self.metrics_step = -1

    def withdraw_stop(self) -> None:
        """Lets a run that was stopped go on."""
        self.stop_reason = None

    def take_best(self, best: Any) -> None:
        """Replaces the best score with one that was chosen among checkpoints which are not at hand."""
        self.best = best

    def add(self, results: Mapping[str, StepResult]) -> None:
        """Adds a step's results, by optimizer, to the epoch's sums."""
        if MAIN in results:
            self.losses.append(results[MAIN].loss)
        else:
            self.steps_without_main += 1
        for optimizer, result in results.items():
            sums = self.sums if optimizer == MAIN else self.other_sums.setdefault(optimizer, {})
            for name, value in result.sums.items():
                sums[name] = sums[name] + value if name in sums else value

    @property
    def skipped_steps(self) -> int:
        """How many of this epoch's steps were skipped or dropped, and so are not in its sums."""
        return self.epoch_steps - len(self.losses) - self.steps_without_main

    def state_dict(self) -> State:
        return {
            **vars(self),
            "losses": torch.from_numpy(np.array(self.losses)),
            "scalars": to_plain(self.scalars),
        }

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(Progress()) | state, losses=array("d", state["losses"].tolist()))
        self.scalars = from_plain(self.scalars)


def _is_of_step_validation(line: Mapping[str, Any]) -> bool:
    """Returns whether a step's validation wrote this line. In media.jsonl, a line's tags are under `values`."""
    return "val/loss_step" in line or any(map(is_step_tag, line.get("values", ())))


@dataclass
class Timing:
    """The seconds spent in this epoch. They are kept out of `Progress`, since only they differ between two runs."""

    batch: float = 0.0
    step: float = 0.0
    train: float = 0.0
    validation: float = 0.0
    checkpoint: float = 0.0

    def scalars(self, steps: int) -> dict[str, float]:
        """Returns the time/* scalars of an epoch of so many steps."""
        return {
            "time/epoch": self.train + self.validation + self.checkpoint,
            "time/train": self.train,
            "time/validation": self.validation,
            "time/checkpoint": self.checkpoint,
            "time/total_batch_iter": self.batch,
            "time/total_train_step": self.step,
            "time/avg_batch_iter": self.batch / steps,
            "time/avg_train_step": self.step / steps,
        }

    def reset(self) -> None:
        """Sets every time to zero, for a new epoch."""
        self.load_state_dict(vars(Timing()))

    def state_dict(self) -> State:
        return dict(vars(self))

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)
