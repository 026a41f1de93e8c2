"""The trainer's settings, which are the keys under `trainer` in conf/train.yaml."""

from dataclasses import dataclass
from typing import Literal

from steadytrain.contracts import BatchStream
from steadytrain.contracts.settings import Count, Natural, Positive
from steadytrain.hardware.determinism import Determinism
from steadytrain.hardware.devices import Precision

# Under debug=quick and debug=overfit, a held-out pass reads this many batches.
DEBUG_BATCHES = 2
# The lengths of this many passes over the data are counted. Later passes are taken to be like them.
_COUNTED_PASSES = 1000


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """How long and how to train. It never changes during a run; all that does is in `TrainState`."""

    # The run ends at whichever limit comes first. "auto" asks the data how many epochs suit it.
    max_epochs: Count | Literal["auto"] | None = None
    max_steps: Count | None = None
    default_epochs: Count | Literal["auto"] | None = None  # what conf/ makes `max_epochs` without `max_steps`
    steps_per_epoch: Count | None = None  # by default, an epoch is a pass over the data

    accumulate: Count = 1  # batches per step
    clip_norm: Positive | None = None  # for the main optimizer's gradients
    precision: Precision = "fp32"
    compile: bool = False

    validate: bool = True
    validate_every: Count | None = None  # steps between further validations
    validation_batches: Count | None = None  # limits those; or without them, the epoch's validation
    test: bool = True  # score the best weights on the test split at the end

    log_every: Count = 50  # steps between logged lines
    log_samples: Natural = 3  # texts that a language or translation model writes after each epoch
    debug: Literal["quick", "overfit", "anomaly"] | None = None

    # These hold for the whole process, so they are put in force before the model is built.
    device: str = "auto"
    threads: Count | None = None
    deterministic: Determinism = "auto"
    tf32: bool | None = None

    def validates_after(self, step: int) -> bool:
        """Returns whether `validate_every` asks for a validation after this step."""
        if not self.validate_every:
            return False
        every = min(self.validate_every, DEBUG_BATCHES) if self.debug == "quick" else self.validate_every
        return step % every == 0

    def batch_limits(self) -> dict[str, int | None]:
        """Returns how many batches a held-out pass reads: after an "epoch", in the "test", and after a "step"."""
        few = DEBUG_BATCHES if self.debug in ("quick", "overfit") else None
        if self.validate_every:
            return {"epoch": few, "test": few, "step": few or self.validation_batches}
        return {"epoch": few or self.validation_batches, "test": few}

    def count_steps(self, stream: BatchStream, epochs: int | None) -> int | None:
        """Returns how many steps a run of so many epochs takes, or None if that cannot be known beforehand."""
        if epochs is None:
            return self.max_steps
        total = epochs * (self.steps_per_epoch or 0)
        for index in range(0 if self.steps_per_epoch else min(epochs, _COUNTED_PASSES)):
            length = stream.length(index)
            if length is None or (self.max_steps and total >= self.max_steps):
                return self.max_steps
            total += -(-length // self.accumulate)
        if not self.steps_per_epoch and epochs > _COUNTED_PASSES:
            total = total * epochs // _COUNTED_PASSES
        return min(total, self.max_steps or total)
