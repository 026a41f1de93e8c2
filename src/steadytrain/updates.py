"""The training methods that conf/update/ names, besides the plain one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from steadytrain.contracts import Loss, Step, Update
from steadytrain.contracts.settings import Count, NonNegative
from steadytrain.errors import UsageError, suggest

__all__ = ["SAM", "Alternating", "Closure"]


class Closure(Update):
    """Lets the optimizer evaluate the loss as often as it likes, as L-BFGS does."""

    def __call__(self, step: Step) -> None:
        if len(step.optimizers) > 1:
            raise UsageError("update=closure serves one optimizer, so it cannot go with `optimizers`.")
        step.apply(closure=step.gradients)


@dataclass
class SAM(Update):
    """Sharpness-aware minimisation (Foret et al., 2021): applies the gradient from `rho` further uphill."""

    rho: NonNegative = 0.05

    def __call__(self, step: Step) -> None:
        here = step.gradients(of=step.optimizers)
        if here.is_finite and here.grad_norm > 0:
            weights = step.parameters(step.optimizers)
            # Buffers are restored too, so that running statistics come only from the unperturbed weights.
            kept = [(tensor, tensor.detach().clone()) for tensor in (*weights, *step.model.buffers())]
            with torch.no_grad():
                for weight in weights:
                    if weight.grad is not None:
                        weight.add_(weight.grad, alpha=self.rho / here.grad_norm)
            step.gradients(of=step.optimizers)
            for tensor, before in kept:
                tensor.detach().copy_(before)
        step.apply(step.optimizers)


@dataclass
class Alternating(Update):
    """Updates each of `optimizers` on the task's method NAME_loss, and then the main one on the task's `step`."""

    every: Mapping[str, Count] = field(default_factory=dict)  # by optimizer: update on one step in so many

    def __call__(self, step: Step) -> None:
        main, *others = step.optimizers
        if not others:
            raise UsageError("update=alternating needs a second optimizer: add one under `optimizers`.")
        if unknown := self.every.keys() - set(step.optimizers):
            name = min(unknown)
            raise UsageError(
                f"update.every.{name}: there is no such optimizer. {suggest(name, step.optimizers)}"
            )
        for name in (*others, main):
            if (step.number - 1) % self.every.get(name, 1) == 0:
                step.gradients(None if name == main else _loss_of(step, name), of=name)
                step.apply(name)


def _loss_of(step: Step, name: str) -> Loss:
    if not hasattr(step.task, f"{name}_loss"):
        raise UsageError(
            f"update=alternating trains optimizers.{name} on the task's method {name}_loss(model, batch), "
            f"which {type(step.task).__name__} does not have."
        )
    return getattr(step.task, f"{name}_loss")
