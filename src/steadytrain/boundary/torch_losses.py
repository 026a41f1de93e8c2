"""Learns what torch's own losses divide by, wherever in the user's code they are called."""

import sys
import traceback
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ON_LABELS = (F.cross_entropy, F.nll_loss)
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_ON_NUMBERS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
# The names of each loss's arguments in order, since the compiler passes them on as the user wrote them.
_WATCHED = {
    loss: loss.__code__.co_varnames[: loss.__code__.co_argcount]
    for loss in (*_ON_LABELS, *_BINARY, *_ON_NUMBERS)
}


class Call(NamedTuple):
    """A recorded call of one of torch's losses."""

    input: Tensor
    target: Tensor
    result: Tensor
    reduction: str
    divisor: Tensor | int  # what the mean divides by
    ignored: int | None  # the label that does not count
    terms: Tensor | None  # the unreduced losses, with `keeps_terms`


class Watching(TorchFunctionMode):
    """A context that records in `calls` each call of one of torch's losses."""

    def __init__(self, keeps_terms: bool = False) -> None:
        """With `keeps_terms`, this reduces each loss itself, and a mean of nothing is 0 where torch's is NaN."""
        super().__init__()
        self.calls: list[Call] = []
        self._keeps_terms = keeps_terms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED:
            return func(*args, **(kwargs or {}))
        given = {**dict(zip(_WATCHED[func], args, strict=False)), **(kwargs or {})}
        if func is F.l1_loss and "weight" not in given and not torch.compiler.is_compiling():
            given["weight"] = _weight_of_l1_loss()
        reduction, is_legacy = given.get("reduction", "mean"), given.get("size_average") is not None
        if reduction not in ("mean", "sum", "none") or is_legacy or given.get("reduce") is not None:
            return func(**given)
        ignored = given.get("ignore_index", -100) if func in _ON_LABELS else None
        divisor, terms = _divisor(func, given["input"], given["target"], given.get("weight"), ignored), None
        if self._keeps_terms:
            terms = func(**{**given, "reduction": "none"})
            result = terms if reduction == "none" else terms.sum()
            result = result / (divisor + (divisor == 0)) if reduction == "mean" else result
        else:
            result = func(**given)
        self.calls.append(Call(given["input"], given["target"], result, reduction, divisor, ignored, terms))
        return result


def _divisor(func: Any, input: Tensor, target: Tensor, weight: Tensor | None, ignored: int | None) -> Any:
    if ignored is None:
        is_weighted = weight is not None and func in (F.mse_loss, F.l1_loss)
        return weight.sum() if weight is not None and is_weighted else max(input.numel(), target.numel())
    if target.is_floating_point():  # a probability for each class
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    labelled = target != ignored
    return (labelled if weight is None else weight[target.long() * labelled] * labelled).sum()


def _weight_of_l1_loss() -> Tensor | None:
    """Reads `weight` from the frame of `F.l1_loss`, since torch omits it when it hands the call to a mode."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame.f_locals.get("weight") for frame in frames if frame.f_code is F.l1_loss.__code__)
