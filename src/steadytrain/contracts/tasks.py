"""The contract for tasks. A `Task` runs the model on a batch, and returns a loss, a `Mean` or an `Output`.

The engine adds up sums and counts over batches and processes, and divides once. That keeps a result independent of
how the samples were batched, and is why it must know whether each value is a sum or a mean.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from steadytrain.contracts.common import State
from steadytrain.contracts.media import Values
from steadytrain.contracts.settings import Mode


@dataclass(slots=True)
class Mean:
    """Marks a loss, a part or a metric as a mean, where the engine would otherwise expect a sum.

    At start-up the engine checks that a value does not depend on how the samples are batched. A `Mean` is exempt, so
    it is also the way to return a loss that compares the samples of a batch, as a contrastive one does.
    """

    value: Tensor | float
    over: float | Tensor | None = None  # how many items it is the mean of; by default the batch's samples


@dataclass(slots=True)
class Output:
    """A task's result for one batch. Each number is a sum or a `Mean`, so that the engine can combine batches."""

    # A `Mean`, one sum, or better one sum per sample, so that incidents can name samples.
    loss: Any
    # What a summed loss is divided by: its tokens or samples, or the sum of their weights. It may be 0.
    count: Any = None
    objective: Any = None  # optimised in place of `loss`, with the same count; `loss` is still reported
    parts: Mapping[str, Any] = field(default_factory=dict)  # named terms of the objective
    # Further values to log: sums, `Mean`s, media, or objects such as those of torchmetrics.
    metrics: Mapping[str, Any] = field(default_factory=dict)
    # Evaluation joins these over a split, for `Task.summarise`, the config's `metrics`, and files of arrays.
    arrays: Mapping[str, Any] = field(default_factory=dict)
    # What a summed metric is divided by, where that is not `count`.
    metric_counts: Mapping[str, float | Tensor] = field(default_factory=dict)


class Task(ABC):
    """Computes the loss of a model on a batch. A subclass must define `step`; the other methods are optional.

    The task's state is what it carries from one batch to the next, such as a recurrent model's hidden state.
    """

    domain: str | None = None  # data, task and model must agree on it, where they state one
    counts_tokens = False  # if the count is of tokens; adds ppl, bpc and speed/tokens_per_second
    wants_arrays: bool | tuple[str, ...] = False  # turns `summarise` on, with all arrays or with these
    shows_examples_by_step = False  # `examples_to_log` is also called at each of `trainer.validate_every`
    metric_modes: ClassVar[Mapping[str, Mode]] = {}  # by name, as in {"f1": "max"}: which way is better
    # Attributes that checkpoints leave out. Each subclass's list adds to this one, which names a note of the engine's.
    untracked: ClassVar[tuple[str, ...]] = ("loss_forms",)

    @abstractmethod
    def step(self, model: Any, batch: Any) -> Output | Mean | Tensor:
        """Returns the batch's loss, which is optimised as it is; or an `Output`, to log more.

        Both training and evaluation call this. The engine does the backward pass, and sets the model's mode.
        """

    def check_model(self, model: nn.Module, configured: nn.Module) -> None:
        """Raises `UsageError` if `step` would not follow what `build_model` has made of the `configured` module."""

    def reset(self) -> None:
        """Forgets the carried state, as before a `fresh` batch or an evaluation, and after a dropped step."""

    def describe(self, batch: Any) -> list[str]:
        """Returns a line of text for each sample of a batch, which an incident shows beside the sample's index."""
        return []

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Values:
        """Returns metrics of a whole split, such as F1, from its joined `Output.arrays`. It needs `wants_arrays`."""
        return {}

    def examples_to_log(self, model: Any, batch: Any, count: int) -> list[str]:
        """Returns the model's text for the first `count` samples of a validation batch, to log as val/samples."""
        return []

    def to(self, device: torch.device) -> None:
        """Moves the modules among the task's attributes to the device."""
        for value in vars(self).values():
            if isinstance(value, nn.Module):
                value.to(device)

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
