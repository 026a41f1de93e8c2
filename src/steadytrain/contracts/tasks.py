"""How a model and a batch give a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from steadytrain.contracts.common import State
from steadytrain.contracts.media import Values
from steadytrain.values import Mode


@dataclass(slots=True)
class Output:
    """A batch's result. Losses and metrics are sums: the engine divides once, by all counts together."""

    loss: Tensor  # reported; one sum, or better one sum per sample, so that incidents can name samples
    count: float | Tensor  # the tokens or samples summed over, or the sum of their weights; it may be 0
    objective: Tensor | None = None  # optimised in place of `loss`
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # named terms of the objective
    metrics: Mapping[str, Any] = field(default_factory=dict)  # each a sum, one per sample, or media
    arrays: Mapping[str, Any] = field(default_factory=dict)  # in evaluation, for `arrays` and `metrics`
    metric_counts: Mapping[str, float | Tensor] = field(
        default_factory=dict
    )  # where `count` is not a metric's


class Task(ABC):
    """How a model and a batch give a loss. Its state is what it carries from batch to batch."""

    domain: str | None = None
    counts_tokens = False  # adds ppl, bpc and speed/tokens_per_second
    wants_arrays: bool | tuple[str, ...] = False  # turns `summarise` on, with all arrays or with these
    metric_modes: ClassVar[Mapping[str, Mode]] = {}  # by name, as in {"f1": "max"}: which way is better

    @abstractmethod
    def step(self, model: Any, batch: Any) -> Output: ...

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
