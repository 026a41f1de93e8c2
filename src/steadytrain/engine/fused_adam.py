"""torch's fused Adam and AdamW on a CPU, without the Python around their kernel, which outweighs a small update."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from steadytrain.torch_private import (
    add_each_,
    fused_adam,
    fused_adamw,
    is_profiling,
    may_have_step_hooks,
    set_grad_enabled,
)

_ONE = torch.ones(())


class FusedAdam:
    """Gives the optimizer's own kernel the optimizer's own state, and so the same bits as its `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._own_step = optimizer, type(optimizer).step

    @classmethod
    def of(cls, optimizer: Optimizer) -> "FusedAdam | None":
        kind, weights = type(optimizer), (one for group in optimizer.param_groups for one in group["params"])
        is_torchs = kind in (Adam, AdamW) and inspect.unwrap(kind.step).__module__ == Adam.__module__
        are_plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in weights)
        return cls(optimizer) if is_torchs and are_plain and fused_adam and fused_adamw else None

    def step(self) -> bool:
        """False, with nothing done, if anything about this step is out of the ordinary."""
        optimizer = self._optimizer
        is_replaced = getattr(optimizer.step, "__func__", None) is not self._own_step
        if is_replaced or may_have_step_hooks(optimizer) or is_profiling():
            return False
        calls = list(map(self._tensors_of, optimizer.param_groups))
        if None in calls:
            return False
        recording = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            for group, tensors in zip(optimizer.param_groups, calls, strict=True):
                _update(group, *tensors)  # type: ignore[misc]
        finally:
            set_grad_enabled(recording)
        return True

    def _tensors_of(self, group: dict[str, Any]) -> tuple[list[Any], ...] | None:
        if not group["fused"] or group["amsgrad"] or group["differentiable"]:
            return None
        weights, grads, means, squares, steps = [], [], [], [], []
        for weight in group["params"]:
            if (grad := weight.grad) is not None:
                if not (state := self._optimizer.state.get(weight)):  # `step` makes it
                    return None
                weights.append(weight)
                grads.append(grad)
                means.append(state["exp_avg"])
                squares.append(state["exp_avg_sq"])
                steps.append(state["step"])
        return weights, grads, means, squares, steps


def _update(group: dict[str, Any], weights: Any, grads: Any, means: Any, squares: Any, steps: Any) -> None:
    if not weights:
        return
    add_each_(steps, [_ONE] * len(steps))  # a Python number would be made a tensor once for each
    (fused_adamw if group["decoupled_weight_decay"] else fused_adam)(
        weights,
        grads,
        means,
        squares,
        [],
        steps,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )
