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
            one: name for name, one in model.named_parameters() if one.requires_grad
        }
        self._strays = _unregistered(model)
        self._reached: set[Tensor] = set()
        self._moved: set[Tensor] = set()  # by a gradient that is not all zero

    def __enter__(self) -> "GradientWatch":
        self._hooks = [
            one.register_post_accumulate_grad_hook(self._note) for one in {**self._names, **self._strays}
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
        trainer, steps = self._trainer, self._trainer.progress.step
        excused = set(trainer.parallel.moved_by_forward)
        if len(trainer.optimizers) > 1 and not trainer.step.is_plain:
            for optimizer in trainer.optimizers.values():
                if self._reached.isdisjoint(optimizer.parameters):  # its turn has not come
                    excused.update(optimizer.parameters)
        names = {one: name for one, name in self._names.items() if one.requires_grad and one not in excused}
        kinds = {
            f"No gradient in {steps} steps": [
                name for one, name in names.items() if one not in self._reached
            ],
            "Only gradients of zero": [
                name for one, name in names.items() if one in self._reached - self._moved
            ],
            "In a plain list or dict, where no optimizer finds them": [
                name for one, name in self._strays.items() if one in self._reached
            ],
        }
        if not any(kinds.values()):
            return ok(f"all {len(names)} trainable tensors get a gradient")
        return found(
            " ".join(f"{kind}: {listed(some)}." for kind, some in kinds.items() if some),
            "Look for a layer that forward skips, for detach(), .data or no_grad, and for a list that should be a "
            "ModuleList. Freeze what is never to train, with requires_grad_(False). A layer that only comes into use "
            "after these steps is no fault.",
        )


def _unregistered(model: nn.Module) -> dict[Tensor, str]:
    registered = set(model.parameters())
    return {
        one: path.removeprefix("model.")
        for path, holder in Snapshot({"model": model}).holders.items()
        if isinstance(one := holder.thing, nn.Parameter) and one.requires_grad and one not in registered
    }
