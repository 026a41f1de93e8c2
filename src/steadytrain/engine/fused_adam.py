"""Calls torch's fused Adam kernel directly on a CPU, since the Python around it takes longer than a small update."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from steadytrain.hardware.torch_private import (
    fused_adam_step,
    is_profiling,
    may_have_step_hooks,
    set_grad_enabled,
)


class _Tensors(NamedTuple):
    """A group's weights that have a gradient, and their state."""

    weights: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]


class FusedAdam:
    """Gives the optimizer's own kernel the optimizer's own state, and so the same bits as its `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._own_step = optimizer, type(optimizer).step

    @classmethod
    def of(cls, optimizer: Optimizer) -> "FusedAdam | None":
        """Returns the fast path for torch's own Adam or AdamW with plain parameters on a CPU, or else None."""
        kind = type(optimizer)
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        is_torchs = kind in (Adam, AdamW) and inspect.unwrap(kind.step).__module__ == Adam.__module__
        are_plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in weights)
        return cls(optimizer) if is_torchs and are_plain else None

    def step(self) -> bool:
        """Takes the step and returns True; or if anything is out of the ordinary, does nothing and returns False."""
        optimizer = self._optimizer
        is_replaced = getattr(optimizer.step, "__func__", None) is not self._own_step
        if is_replaced or may_have_step_hooks(optimizer) or is_profiling():
            return False
        of_groups = list(map(self._tensors_of, optimizer.param_groups))
        if None in of_groups:
            return False
        recording = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            for group, tensors in zip(optimizer.param_groups, of_groups, strict=True):
                if tensors and tensors.weights:
                    fused_adam_step(*tensors, group, group["decoupled_weight_decay"])
        finally:
            set_grad_enabled(recording)
        return True

    def _tensors_of(self, group: dict[str, Any]) -> _Tensors | None:
        if not group["fused"] or group["amsgrad"] or group["differentiable"]:
            return None
        weights, means, squares, steps = tensors = _Tensors([], [], [], [])
        for weight in group["params"]:
            if weight.grad is not None:
                if not (state := self._optimizer.state.get(weight)):  # the optimizer's own `step` creates it
                    return None
                weights.append(weight)
                means.append(state["exp_avg"])
                squares.append(state["exp_avg_sq"])
                steps.append(state["step"])
        return tensors
