"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn

from steadytrain.contracts import GradientsReady, Policy, State, StepFinished
from steadytrain.contracts.policies import ignores_gradients
from steadytrain.contracts.settings import Fraction
from steadytrain.hardware.torch_private import lerp_each_
from steadytrain.tensors import placed_like


class EMA(Policy):
    """Keeps an exponential moving average of the weights, which starts at the weights after the first update.

    Buffers are not averaged; the engine measures batch norm's statistics anew.
    """

    untracked = ("_averages",)  # state_dict has them

    def __init__(self, model: nn.Module, decay: Fraction = 0.999, warmup: bool = True) -> None:
        self._weights = dict(model.named_parameters())
        self._decay, self._warmup = decay, warmup
        self._averages: dict[str, Tensor] = {}
        self._updates = 0

    @ignores_gradients
    def gradients_ready(self, event: GradientsReady) -> None:
        if 0 < len(self._averages) < len(self._weights):
            self._begin_averages()  # a weight that has just thawed had its present value all along

    def _begin_averages(self) -> None:
        for name, weight in self._weights.items():
            if weight.requires_grad and name not in self._averages:
                self._averages[name] = weight.detach().clone()

    @torch.no_grad()
    def step_finished(self, event: StepFinished) -> None:
        if not event.updated:
            return
        self._updates += 1
        if not self._averages:
            self._begin_averages()
            return
        # Without warm-up, a short run's average would be mostly its first iterate.
        decay = min(self._decay, self._updates / (self._updates + 9)) if self._warmup else self._decay
        lerp_each_(list(self._averages.values()), [self._weights[name] for name in self._averages], 1 - decay)

    def averages(self) -> dict[Tensor, Tensor]:
        """Returns each weight's moving average, by weight. It is empty until the first update."""
        return {self._weights[name]: average for name, average in self._averages.items()}

    def state_dict(self) -> State:
        return {"averages": self._averages, "updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        self._averages = {
            name: placed_like(value, self._weights[name]) for name, value in state["averages"].items()
        }
        self._updates = state["updates"]
