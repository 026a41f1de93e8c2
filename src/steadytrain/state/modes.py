"""Keeps the train and eval modes that the user chose. They are set through `train`, which a module may override."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from steadytrain.hardware.torch_private import BATCH_NORMS


def in_eval(model: nn.Module) -> set[nn.Module]:
    """Returns the model's modules that are in eval mode."""
    return {module for module in model.modules() if not module.training}


def set_modes(model: nn.Module, resting: Collection[nn.Module]) -> None:
    """Leaves exactly the `resting` modules in eval mode. Parents come first, since `train` reaches their children."""
    for module in model.modules():
        if module.training == (module in resting):
            module.train(not module.training)


def left_in_eval(model: nn.Module) -> set[nn.Module]:
    """Returns the parts that the model's owner means to stay in eval mode while the rest trains.

    A model that is itself in eval mode has none. Nor does it count where `from_pretrained` has left a backbone,
    unless all of that is frozen.
    """
    resting = in_eval(model) if model.training else set()
    for module in model.modules():
        if module in resting and _is_pretrained(module) and any(p.requires_grad for p in module.parameters()):
            resting -= set(module.modules())
    return resting


def _is_pretrained(module: nn.Module) -> bool:
    """Returns whether a module has `save_pretrained`, as a whole model of the Hub has, or is part of such a one."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return hasattr(module, "save_pretrained") or not libraries.isdisjoint({"transformers", "diffusers"})


def start_training(model: nn.Module, resting: Collection[nn.Module] | None = None) -> None:
    """Calls `model.train()`, and puts these parts back in eval mode: by default, those that were left in it."""
    if resting is None:
        resting = left_in_eval(model)
    model.train()
    set_modes(model, {*resting, *in_eval(model)})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each module its own mode back."""
    resting = in_eval(model)
    model.eval()
    try:
        yield
    finally:
        (set_modes if model in resting else start_training)(model, resting)


@contextmanager
def as_saved(model: nn.Module, resting_then: Collection[str] | None = None) -> Iterator[None]:
    """Puts the modules in the modes that their weights were saved in, since `eval` may fold an adapter into those.

    `resting_then` names the modules that were in eval mode. Without it, the model is taken to have been training.
    """
    resting = in_eval(model)
    if resting_then is not None:
        set_modes(model, {module for name, module in model.named_modules() if name in resting_then})
    elif model in resting:
        model.train()
    try:
        yield
    finally:
        set_modes(model, resting)


def batch_norms(model: nn.Module) -> list[Any]:
    """Returns the model's batch norms that are gathering running statistics."""
    return [
        module
        for module in model.modules()
        if isinstance(module, BATCH_NORMS) and module.training and module.track_running_stats
    ]


@contextmanager
def allowing_one_sample(model: nn.Module) -> Iterator[None]:
    """Makes a batch norm that gets one value for each channel use its running statistics, where torch would raise."""

    def choose(norm: nn.Module, inputs: Sequence[Any]) -> None:
        norm.training = not inputs or inputs[0].numel() > inputs[0].shape[1]

    hooks = {norm: norm.register_forward_pre_hook(choose) for norm in batch_norms(model)}
    try:
        yield
    finally:
        for norm, hook in hooks.items():
            hook.remove()
            norm.training = True
