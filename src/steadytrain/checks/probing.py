"""Runs a model on a batch and on an altered one, to see whether a part that must not move does, and where first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.boundary.losses import run_loss
from steadytrain.contracts import Batch, Output
from steadytrain.engine import Trainer
from steadytrain.tasks import Chat, Translation
from steadytrain.tensors import cloned, tensors_in

# Returns the part of a tensor that must not move, or None for a shape that the check does not know.
Part = Callable[[Tensor], Tensor | None]

# The kept part has moved if it changes by this share of the tensor's largest change, and by more than rounding.
_SHARE, _ROUNDING = 1e-3, 1e-5

UNREPEATABLE = "the same batch and seed give another loss each time"


@dataclass
class Pass:
    """What one forward pass showed."""

    output: Output
    calls: list[tuple[Any, list[Tensor]]] = field(default_factory=list)  # the model's arguments and results
    seen: list[tuple[str, Tensor]] = field(default_factory=list)  # in order: a place, and its kept part


@contextmanager
def ready_to_probe(trainer: Trainer) -> Iterator[None]:
    """Isolates the trainer for probing, and fills all-zero weights with noise, which stays there afterwards.

    Without the noise, a branch behind a gate that starts at zero would show none of its faults.
    """
    model, task = trainer.model, trainer.task
    if isinstance(task, Translation):
        task.scores = ()  # decoding is slow, and reads no target
    if isinstance(task, Chat):
        task.shortcuts = False  # which go around the model's `forward`, and leave no row for each sample
    with trainer.evaluator.isolated():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.02)
        yield


def run_pass(
    trainer: Trainer, batch: Batch, part: Part | None = None, alter: Callable[[Any], Any] | None = None
) -> Pass:
    """Runs the task on a batch, without autocast and with a fixed seed, and returns what the model took and gave.

    `alter` may replace the arguments of the model's forward. With `part`, that part of each module's input and
    output is kept too.
    """
    model, task = trainer.model, trainer.task
    calls: list[tuple[Any, list[Tensor]]] = []
    seen: list[tuple[str, Tensor]] = []

    def note(place: str, values: Any) -> None:
        kept = (part(tensor) for tensor in _floats(values)) if part else ()
        seen.extend((place, tensor.clone()) for tensor in kept if tensor is not None)

    def entering(name: str, module: nn.Module, arguments: Any) -> None:
        note(f"on the way into {name}, so in the code before it", arguments)

    def leaving(name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        note(f"in {name}", result)

    def calling(module: nn.Module, *given: Any) -> Any:
        return alter(given) if alter else None

    def returning(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        calls.append(((args, kwargs), cloned(_floats(result))))

    hooks = []
    if not isinstance(model, torch.jit.ScriptModule):
        hooks += [model.register_forward_pre_hook(calling, with_kwargs=True)]
        hooks += [model.register_forward_hook(returning, with_kwargs=True)]
    for path, module in model.named_modules(prefix="model") if part else ():
        if not isinstance(module, torch.jit.ScriptModule):
            name = f"{path} ({type(module).__name__})"
            hooks += [module.register_forward_pre_hook(partial(entering, name))]
            hooks += [module.register_forward_hook(partial(leaving, name))]
    try:
        torch.manual_seed(0)
        task.reset()
        data = cloned(trainer.evaluator.on_device(batch))
        return Pass(run_loss(None, task, model, data, len(batch.samples)), calls, seen)
    finally:
        for hook in hooks:
            hook.remove()


def repeats(trainer: Trainer, batch: Batch, earlier: Pass) -> bool:
    """Returns whether the batch gives the same loss again. If not, the model has a state or generator of its own."""
    return torch.equal(run_pass(trainer, batch).output.loss, earlier.output.loss)


def _floats(values: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors_in(values)
        if tensor.is_floating_point() and tensor.layout == torch.strided
    ]


def moves(before: Tensor, after: Tensor, part: Part) -> bool | None:
    """Returns whether `part` of a tensor differs between two passes; None if they cannot tell, as when equal."""
    if before.shape != after.shape:
        return None
    change = (after - before).abs().nan_to_num(0, 0, 0)
    if (kept := part(change)) is None or not change.any():
        return None
    return bool(kept.max() > max(_SHARE * change.max(), _ROUNDING * before.abs().nan_to_num(0, 0, 0).max()))


def first_place(before: Pass, after: Pass) -> str:
    """Returns a sentence that names the first module in which two watched passes differ."""
    for (place, old), (_, new) in zip(before.seen, after.seen, strict=False):
        if old.shape == new.shape and (old - new).abs().max() > _ROUNDING * old.abs().max():
            return f"It first shows {place}."
    return "It shows in no module, so it is in the code around them."
