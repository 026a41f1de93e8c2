"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn

from steadytrain.contracts import Policy, State, StepFinished
from steadytrain.tensors import placed_like
from steadytrain.values import Fraction


class EMA(Policy):
    """Starts at the first iterate. Buffers, such as batch norm's statistics, are not averaged."""

    def __init__(self, model: nn.Module, decay: Fraction = 0.999, warmup: bool = True) -> None:
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._decay, self._warmup = decay, warmup
        self._averages: dict[str, Tensor] = {}
        self._updates = 0

    @torch.no_grad()
    def step_finished(self, event: StepFinished) -> None:
        if not event.updated:
            return
        self._updates += 1
        if not self._averages:
            self._averages = {name: weight.detach().clone() for name, weight in self._weights.items()}
            return
        # Without warm-up, a short run's average would be mostly its first iterate.
        decay = min(self._decay, self._updates / (self._updates + 9)) if self._warmup else self._decay
        torch._foreach_lerp_(list(self._averages.values()), list(self._weights.values()), 1 - decay)

    def averages(self) -> dict[Tensor, Tensor]:
        return {self._weights[name]: average for name, average in self._averages.items()}

    def state_dict(self) -> State:
        return {"averages": self._averages, "updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        self._averages = {
            name: placed_like(value, self._weights[name]) for name, value in state["averages"].items()
        }
        self._updates = state["updates"]
