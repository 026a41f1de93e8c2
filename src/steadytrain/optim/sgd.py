"""SGD, and its two forms that also keep the plain mean of the iterates."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from steadytrain.contracts import Scalars, State
from steadytrain.contracts.settings import Count, Fraction, Natural, NonNegative, Positive
from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import add_each, add_each_, lerp_each_, mul_each_
from steadytrain.optim.base import EagerOptimizer

log = logging.getLogger(__name__)


class SGD(EagerOptimizer):
    """The updates of `torch.optim.SGD`, with fewer passes over the weights."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Positive,
        momentum: Fraction = 0.0,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise UsageError("optimizer.nesterov needs optimizer.momentum above 0.")
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        )

    def _update(self) -> None:
        for group in self.param_groups:
            weights = group["params"]
            steps: Sequence[Tensor] = [grad for weight in weights if (grad := weight.grad) is not None]
            if not steps:
                continue
            if len(steps) < len(weights):
                weights = [weight for weight in weights if weight.grad is not None]
            if group["momentum"]:
                steps = self._with_momentum(weights, steps, group)
            elif group["weight_decay"]:
                # Not a product with 1 - lr * decay, which float32 rounds to 1 for a small decay.
                add_each_(weights, weights, alpha=-group["lr"] * group["weight_decay"])
            add_each_(weights, list(steps), alpha=-group["lr"])

    def _with_momentum(
        self, weights: list[Tensor], grads: Sequence[Tensor], group: State
    ) -> Sequence[Tensor]:
        if group["weight_decay"]:
            grads = add_each(list(grads), weights, alpha=group["weight_decay"])
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        mul_each_(buffers, group["momentum"])
        add_each_(buffers, list(grads))
        return add_each(list(grads), buffers, alpha=group["momentum"]) if group["nesterov"] else buffers


class ASGD(SGD):
    """SGD that also averages every iterate after its first `start_step` updates."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Positive,
        momentum: Fraction = 0.0,
        weight_decay: NonNegative = 0.0,
        start_step: Natural | None = 0,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay)
        self._start_step = start_step
        self._updates = 0
        self._averaged = 0

    def _trigger_settings(self) -> State:
        return {"start_step": self._start_step}

    def _should_average(self) -> bool:
        return self._averaged > 0 or (self._start_step is not None and self._updates > self._start_step)

    def _update(self) -> None:
        if self._averaged:
            self._begin_averages()  # a weight that has just thawed had its present value all along
        super()._update()
        self._updates += 1
        if not self._should_average():
            return
        if not self._averaged:
            self._begin_averages()
        self._averaged += 1
        if averages := self.averages():
            lerp_each_(list(averages.values()), list(averages), 1 / self._averaged)

    def _begin_averages(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.requires_grad and "average" not in self.state[weight]:
                    self.state[weight]["average"] = weight.detach().clone()

    def averages(self) -> dict[Tensor, Tensor]:
        """Returns each weight's running mean, by weight. It is empty until averaging begins."""
        return {weight: state["average"] for weight, state in self.state.items() if "average" in state}

    def state_dict(self) -> State:
        counts = {"updates": self._updates, "averaged": self._averaged}
        return {**super().state_dict(), **counts, "trigger": self._trigger_settings()}

    def load_state_dict(self, state_dict: State) -> None:
        if state_dict["averaged"] or state_dict.get("triggered"):
            for name, before in state_dict.get("trigger", {}).items():
                if self._trigger_settings()[name] != before:
                    raise UsageError(f"optimizer.{name} would have no effect: averaging has already begun.")
        super().load_state_dict(state_dict)
        self._updates, self._averaged = state_dict["updates"], state_dict["averaged"]


class NTASGD(ASGD):
    """Starts to average, for good, once the validation loss stops improving (Merity et al., 2017)."""

    watches = "val/loss"

    def __init__(
        self,
        params: Iterable[Any],
        lr: Positive,
        momentum: Fraction = 0.0,
        weight_decay: NonNegative = 0.0,
        n: Count = 5,
        rule: Literal["reference", "window"] = "reference",
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, start_step=None)
        self._n, self._rule = n, rule
        self._losses: list[float] = []
        self.triggered = False

    def _trigger_settings(self) -> State:
        return {"n": self._n, "rule": self._rule}

    def _should_average(self) -> bool:
        return self.triggered

    def epoch_finished(self, metrics: Scalars) -> Scalars:
        """Records the validation loss, and starts averaging if it has stopped improving. Returns a tag to log."""
        if not self.triggered:
            loss = metrics[self.watches]
            self._losses.append(math.inf if math.isnan(loss) else loss)
            self.triggered = self._fires()
            if self.triggered:
                log.info("NT-ASGD: triggered after epoch %d; averaging from here on.", len(self._losses) - 1)
        return {"optimizer/averaging": float(self.triggered)}

    def forget_scores(self) -> None:
        """Forgets the earlier losses, when later ones are not comparable with them. Their epochs still count."""
        self._losses = [math.inf] * len(self._losses)

    def _fires(self) -> bool:
        losses, n, latest = self._losses, self._n, len(self._losses) - 1
        if self._rule == "reference":
            return latest > n and losses[latest] > min(losses[: latest - n])
        return latest >= n and losses[latest - n] < min(losses[latest - n + 1 :])

    def state_dict(self) -> State:
        return {**super().state_dict(), "losses": list(self._losses), "triggered": self.triggered}

    def load_state_dict(self, state_dict: State) -> None:
        super().load_state_dict(state_dict)
        self._losses, self.triggered = list(state_dict["losses"]), state_dict["triggered"]
