"""Muon (Jordan et al., 2024) for hidden matrices, and AdamW for the other parameters."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import State
from steadytrain.contracts.settings import Count, Fraction, NonNegative, Positive
from steadytrain.hardware.devices import has_fast_bfloat16
from steadytrain.hardware.torch_private import fused_adam_step, lerp_each, lerp_each_, mul_each_
from steadytrain.optim.base import EagerOptimizer
from steadytrain.tensors import placed_like, whole

_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(EagerOptimizer):
    """Muon with AdamW. Matrix updates have the RMS `lr * matrix_scale`, so one learning rate serves both.

    `torch.optim.Muon` takes only matrices, one at a time, and always in bfloat16, which most CPUs emulate.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: Positive,
        matrix_scale: Positive = 0.2,
        momentum: Fraction = 0.9,
        iterations: Count = 5,
        betas: tuple[Fraction, Fraction] = (0.9, 0.99),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        hidden = _hidden_matrices(model)
        matrices = [weight for weight in model.parameters() if weight in hidden]
        others = [weight for weight in model.parameters() if weight not in hidden]
        groups = [
            {
                "params": matrices,
                "matrix_scale": matrix_scale,
                "momentum": momentum,
                "iterations": iterations,
            },
            {"params": others, "betas": tuple(betas), "eps": eps},
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    def _update(self) -> None:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                (self._adamw if "betas" in group else self._muon)(weights, group)

    def _buffers(self, weights: list[Any], name: str, make: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = make(weight)
        return [self.state[weight][name] for weight in weights]

    def _muon(self, weights: list[Any], group: State) -> None:
        grads = [weight.grad for weight in weights]
        buffers = self._buffers(weights, "momentum_buffer", torch.zeros_like)
        lerp_each_(buffers, grads, 1 - group["momentum"])
        if group["weight_decay"]:
            mul_each_(weights, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)
        for weight, ahead in zip(weights, lerp_each(grads, buffers, group["momentum"]), strict=True):
            matrix = whole(ahead).flatten(1)
            by_shape[matrix.shape].append((weight, matrix))
        for shape, members in by_shape.items():
            updates = orthogonalise(torch.stack([matrix for _, matrix in members]), group["iterations"])
            size = group["lr"] * group["matrix_scale"] * max(shape) ** 0.5
            for (weight, _), update in zip(members, updates, strict=True):
                weight.add_(placed_like(update.reshape(weight.shape), weight), alpha=-size)

    def _adamw(self, weights: list[Any], group: State) -> None:
        steps = self._buffers(weights, "updates", lambda weight: torch.zeros((), device=weight.device))
        means = self._buffers(weights, "exp_avg", torch.zeros_like)
        squares = self._buffers(weights, "exp_avg_sq", torch.zeros_like)
        fused_adam_step(weights, means, squares, steps, group, decoupled=True)


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """Moves the singular values of a stack of matrices near 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    values = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    if values.is_cuda or (values.is_cpu and has_fast_bfloat16()):
        values = values.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(iterations):
        gram = values.mT @ values if tall else values @ values.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        values = torch.baddbmm(values, *((values, polynomial) if tall else (polynomial, values)), beta=a)
    return values.to(matrices.dtype)


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Returns the parameters with two or more axes, except for embeddings and the last linear layer."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    output = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    outer = {module.weight for module in (*embeddings, *output)}
    return {weight for weight in model.parameters() if weight.ndim >= 2 and weight not in outer}
