"""Train and eval modes, which are the user's. They change only through `train`, since a module may override it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from steadytrain.torch_private import BATCH_NORMS


def in_eval(model: nn.Module) -> set[nn.Module]:
    return {module for module in model.modules() if not module.training}


def set_modes(model: nn.Module, resting: Collection[nn.Module]) -> None:
    """Exactly these are in eval mode afterwards. Parents come first, since `train` reaches their children."""
    for module in model.modules():
        if module.training == (module in resting):
            module.train(not module.training)


def start_training(model: nn.Module, resting: Collection[nn.Module] | None = None) -> None:
    """`model.train()`, but for parts that were left in eval mode. A model that is itself in it has no such parts."""
    if resting is None:
        resting = in_eval(model) if model.training else ()
    model.train()
    set_modes(model, {*resting, *in_eval(model)})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    resting = in_eval(model)
    model.eval()
    try:
        yield
    finally:
        (set_modes if model in resting else start_training)(model, resting)


@contextmanager
def as_saved(model: nn.Module, resting_then: Collection[str] | None = None) -> Iterator[None]:
    """Weights are loaded in the modes that they were saved in, since `eval` may fold an adapter into them.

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
    """Those that are gathering running statistics."""
    return [
        module
        for module in model.modules()
        if isinstance(module, BATCH_NORMS) and module.training and module.track_running_stats
    ]


@contextmanager
def allowing_one_sample(model: nn.Module) -> Iterator[None]:
    """A batch norm that gets one value for each channel uses its running statistics, where torch would raise."""

    def choose(norm: nn.Module, inputs: Sequence[Any]) -> None:
        norm.training = not inputs or inputs[0].numel() > inputs[0].shape[1]

    hooks = {norm: norm.register_forward_pre_hook(choose) for norm in batch_norms(model)}
    try:
        yield
    finally:
        for norm, hook in hooks.items():
            hook.remove()
            norm.training = True
