"""An optimizer's gradients within a step, and the arithmetic on them. step.py says why they are divided late."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from steadytrain.contracts import StepResult
from steadytrain.hardware.torch_private import mul_each_


@dataclass(slots=True)
class Turn:
    """One optimizer's latest gradients in a step, and what became of them."""

    result: StepResult
    grads: list[Tensor]  # this process's part
    norm: float  # before clipping
    factor: float  # what the gradients must still be multiplied by, to be those of the mean loss
    rates: dict[str, float] | None = None  # the learning rates that were used, once the gradients are applied


@contextmanager
def zeroing_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Replaces incoming gradients with zeros. A mean over nothing would give NaN, even with a weight of 0."""
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield


def divide_and_clip(turn: Turn, clip_norm: float | None) -> None:
    """Applies the pending `turn.factor`, and clips to `clip_norm`, in one pass over the gradients."""
    factor, turn.factor = turn.factor, 1.0
    if clip_norm is not None and turn.norm > clip_norm:
        factor *= clip_norm / (turn.norm + 1e-6)
    if factor != 1 and turn.grads:
        mul_each_(turn.grads, factor)


def are_multiples(grads: list[Tensor], copies: list[Tensor], factor: float) -> bool:
    """Returns whether the gradients are exactly what `divide_and_clip` makes of the copies. The host waits once."""
    if [(grad.shape, grad.layout) for grad in grads] != [(copy.shape, copy.layout) for copy in copies]:
        return False
    differences = []
    for grad, copy in zip(grads, copies, strict=True):
        mul_each_([expected := copy.clone()], factor)
        difference = grad.coalesce() - expected.coalesce() if grad.is_sparse else grad != expected
        differences.append((difference.coalesce().values() if grad.is_sparse else difference).any())
    return not (differences and torch.stack(differences).any())
