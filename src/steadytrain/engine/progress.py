"""Where a run stands, and the sums of the epoch in hand."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from steadytrain.contracts import State


@dataclass
class Progress:
    step: int = 0  # steps finished
    epoch: int = 0  # the one in hand, or the next
    phase: Literal["between", "train", "validate"] = "between"
    epoch_steps: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    scalars: dict[str, float] = field(default_factory=dict)  # from policies, for the epoch's line
    lr: float = 0.0  # of the latest update, apart from its batch's own scale
    best: dict[str, Any] | None = None  # over whole epochs
    ranking: str = ""  # the mode and metric that chose `best`
    metrics: dict[str, float] = field(default_factory=dict)  # the latest epoch line
    metrics_step: int = -1
    stop_reason: str | None = None
    stop_revision: int = 0  # a stop holds until the config changes

    @property
    def is_cut_short(self) -> bool:
        """Validated in mid-epoch, because the run was ending."""
        return self.phase == "train" and self.metrics_step == self.step

    @property
    def latest_epoch(self) -> int:
        return max(0, self.epoch - (self.phase == "between"))

    def begin_epoch(self) -> None:
        self.phase, self.epoch_steps, self.sums, self.losses = "train", 0, {}, array("d")

    def add(self, loss: float, sums: dict[str, float]) -> None:
        self.losses.append(loss)
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value

    def state_dict(self) -> State:
        return {**vars(self), "losses": torch.from_numpy(np.array(self.losses))}

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state, losses=array("d", state["losses"].tolist()))


@dataclass
class Timing:
    """Seconds in the epoch in hand. Apart from `Progress`, because only these differ between two runs."""

    batch: float = 0.0
    step: float = 0.0
    train: float = 0.0
    validation: float = 0.0
    checkpoint: float = 0.0

    def scalars(self, steps: int) -> dict[str, float]:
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
        self.load_state_dict(vars(Timing()))

    def state_dict(self) -> State:
        return dict(vars(self))

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)
