"""`unused-parameters`: trainable parameters that get no gradient."""

from torch import Tensor, nn

from steadytrain.checks.bench import Result, found, listed, ok
from steadytrain.engine import Trainer
from steadytrain.state.snapshot import Snapshot


class GradientWatch:
    """Notes the gradients of all backward passes while it is entered."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, model = trainer, trainer.model
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self._strays = _unregistered(model)
        self._reached: set[Tensor] = set()
        self._moved: set[Tensor] = set()  # by a gradient that is not all zero

    def __enter__(self) -> "GradientWatch":
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._note)
            for parameter in {**self._names, **self._strays}
        ]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, parameter: Tensor) -> None:
        self._reached.add(parameter)
        if parameter not in self._moved and parameter.grad is not None and parameter.grad.to_dense().any():
            self._moved.add(parameter)

    def result(self) -> Result:
        """Returns which parameters got no gradient or only zeros, and which got one but are not registered."""
        trainer, steps = self._trainer, self._trainer.progress.step
        excused = set(trainer.parallel.moved_by_forward)
        if len(trainer.optimizers) > 1 and not trainer.step.is_plain:
            for optimizer in trainer.optimizers.values():
                if self._reached.isdisjoint(optimizer.parameters):  # its turn has not come
                    excused.update(optimizer.parameters)
        names = {
            parameter: name
            for parameter, name in self._names.items()
            if parameter.requires_grad and parameter not in excused
        }
        kinds = {
            f"No gradient in {steps} steps": [
                name for parameter, name in names.items() if parameter not in self._reached
            ],
            "Only gradients of zero": [
                name for parameter, name in names.items() if parameter in self._reached - self._moved
            ],
            "In a plain list or dict, where no optimizer finds them": [
                name for parameter, name in self._strays.items() if parameter in self._reached
            ],
        }
        if not any(kinds.values()):
            return ok(f"all {len(names)} trainable tensors get a gradient")
        return found(
            " ".join(f"{kind}: {listed(of_kind)}." for kind, of_kind in kinds.items() if of_kind),
            "Look for a layer that forward skips, for detach(), .data or no_grad, and for a list that should be a "
            "ModuleList. Freeze what is never to train, with requires_grad_(False). A layer that only comes into use "
            "after these steps is no fault.",
        )


def _unregistered(model: nn.Module) -> dict[Tensor, str]:
    """Returns the name of each trainable parameter that the model holds but `model.parameters()` does not yield."""
    registered = set(model.parameters())
    return {
        parameter: path.removeprefix("model.")
        for path, holder in Snapshot({"model": model}).holders.items()
        if isinstance(parameter := holder.thing, nn.Parameter)
        and parameter.requires_grad
        and parameter not in registered
    }
