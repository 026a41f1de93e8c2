"""A run leaves a caller's model in eval mode. This tells that apart from the modes that its owner has chosen."""

import weakref

from torch import nn

from steadytrain.boundary import modes
from steadytrain.errors import UsageError

_FIRST_MODES: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
# By module, a token of the latest run that has had it in train mode.
_TRAINED_IN: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


def renew_modes(model: nn.Module) -> None:
    """A run leaves the whole model in eval mode, which hides the parts that its owner had put in it."""
    if model.training or model not in _FIRST_MODES:
        resting = modes.left_in_eval(model)
        _FIRST_MODES[model] = {name for name, one in model.named_modules() if one in resting}
    modes.start_training(model, {one for name, one in model.named_modules() if name in _FIRST_MODES[model]})


def refuse_modes_left_by_a_run(model: nn.Module) -> None:
    """A part of an earlier run's model is in eval mode whether its owner wants that or not, so they must say."""
    resting = modes.left_in_eval(model)
    awake = {_TRAINED_IN.get(one) for one in model.modules() if one.training}
    unclear = {
        name: one
        for name, one in model.named_modules(prefix="model")
        if one in resting
        and _TRAINED_IN.get(one) not in {None, *awake}
        and any(p.requires_grad for p in one.parameters())
    }
    if unclear:
        before = modes.in_eval(model)
        model.train()  # which its class may have overridden, to say just that
        names = [name for name, one in unclear.items() if one.training]
        modes.set_modes(model, before)
        if names:
            raise UsageError(
                f"{names[0]} is in eval mode, as an earlier run has left it. To train it with its dropout and batch "
                "norm, call model.train() first. To keep it as it is, freeze it with requires_grad_(False)."
            )


def note_trained(model: nn.Module) -> None:
    run = object()
    _TRAINED_IN.update((one, run) for one in model.modules() if one.training)
