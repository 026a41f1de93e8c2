"""`initial-loss`: an untrained model should be about as good as chance."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from steadytrain.checks.bench import Result, found, inapplicable, ok
from steadytrain.contracts import Batch
from steadytrain.engine import Trainer
from steadytrain.tasks import Chat, Language, Translation


class _Guess(NamedTuple):
    """The mean value of a classification loss, and its number of classes."""

    loss: float
    classes: int


class _Guesses(TorchFunctionMode):
    """Finds torch's losses over classes, wherever in the user's code they are called."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Guess] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            mean = func(*args[:2], ignore_index=kwargs.get("ignore_index", -100))
            self.found.append(_Guess(mean.item(), args[0].shape[min(1, args[0].ndim - 1)]))
        elif func in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
            self.found.append(_Guess(func(*args[:2]).item(), 2))
        return func(*args, **kwargs)


def check_initial_loss(trainer: Trainer, batch: Batch) -> Result:
    """Compares the first batch's cross-entropy with that of a uniform guess.

    The model must be in training mode, as in the first step, since a batch norm has no statistics yet.
    """
    task = trainer.task
    with trainer.evaluator.isolated(), torch.enable_grad(), _Guesses() as guesses:
        output = trainer.evaluator.forward(batch)
    reported = float(output.loss.detach().sum()) / float(output.count or math.nan)
    if isinstance(task, Chat | Language | Translation):
        loss, classes = reported, len(task.tokenizer)
    elif guesses.found:
        loss, classes = guesses.found[0]
    else:
        return inapplicable("the loss is not a cross-entropy, so it has no level of chance")
    chance = math.log(classes)
    most, told = chance + max(1.0, chance / 2), f"chance among {classes:,} classes is {chance:.3g}"
    if not loss <= most:
        return found(
            f"The first batch's loss is {loss:.4g}, where {told}. The model's last layer is sure of wrong answers.",
            "Scale the inputs, and make that layer's initial weights smaller. With loaded weights, check the classes' order.",
        )
    return ok(f"{loss:.3g}, where {told}")
