"""How a model and a batch give a loss."""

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
    """A mean, where a sum would otherwise be expected: as a loss, a part or a metric.

    It is taken at its word, so it may also depend on the rest of its batch, as a contrastive loss does.
    """

    value: Tensor | float
    over: float | Tensor | None = None  # how many items it is the mean of; by default the batch's samples


@dataclass(slots=True)
class Output:
    """A batch's result. Each value is a sum or a `Mean`, so that the engine can give that of all batches together."""

    loss: Any  # reported; a `Mean`, one sum, or better one sum per sample, so that incidents can name samples
    count: Any = None  # of a sum: the tokens or samples in it, or the sum of their weights; it may be 0
    objective: Any = None  # optimised in place of `loss`, with the same count
    parts: Mapping[str, Any] = field(default_factory=dict)  # named terms of the objective
    metrics: Mapping[str, Any] = field(default_factory=dict)  # also media, or objects as in torchmetrics
    arrays: Mapping[str, Any] = field(default_factory=dict)  # in evaluation, for `arrays` and `metrics`
    metric_counts: Mapping[str, float | Tensor] = field(default_factory=dict)  # for sums over something else


class Task(ABC):
    """How a model and a batch give a loss. Its state is what it carries from batch to batch."""

    domain: str | None = None
    counts_tokens = False  # adds ppl, bpc and speed/tokens_per_second
    wants_arrays: bool | tuple[str, ...] = False  # turns `summarise` on, with all arrays or with these
    metric_modes: ClassVar[Mapping[str, Mode]] = {}  # by name, as in {"f1": "max"}: which way is better
    untracked: ClassVar[tuple[str, ...]] = ("loss_forms",)  # attributes not to save; subclasses add their own

    @abstractmethod
    def step(self, model: Any, batch: Any) -> Output | Mean | Tensor:
        """Returns the batch's loss, which is optimised as it is; or an `Output`, to log more."""

    def reset(self) -> None:
        """Forgets carried state."""

    def describe(self, batch: Any) -> list[str]:
        """One line of text per sample, for incidents."""
        return []

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Values:
        """Metrics of a whole split, from its joined `Output.arrays`."""
        return {}

    def examples_to_log(self, model: Any, batch: Any, count: int) -> list[str]:
        """What the model makes of the first samples of a validation batch. It is logged as val/samples."""
        return []

    def to(self, device: torch.device) -> None:
        for value in vars(self).values():
            if isinstance(value, nn.Module):
                value.to(device)

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
