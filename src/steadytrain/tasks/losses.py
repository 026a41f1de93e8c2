"""A user's `task.loss`, brought to a sum and a count, so that no mean depends on how the samples are batched."""

import logging
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steadytrain.boundary.modules import Buffers
from steadytrain.boundary.side_effects import AsFound
from steadytrain.contracts import Output, State
from steadytrain.randomness import generators_preserved
from steadytrain.tensors import cloned

log = logging.getLogger(__name__)

LossFunction = Callable[[Tensor, Tensor], Any]

_ON_LABELS = (F.cross_entropy, F.nll_loss)
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_WATCHED = (*_ON_LABELS, *_BINARY, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


class _Call(NamedTuple):
    """One call of one of torch's losses."""

    input: Tensor
    terms: Tensor  # unreduced
    divisor: Tensor | int  # of their mean
    result: Tensor
    reduction: str
    ignored: int | None  # the label that does not count


class _Watching(TorchFunctionMode):
    """Learns what torch's losses divide by, wherever in the user's code they are called."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss and "weight" not in kwargs:
            kwargs["weight"] = _weight_of_l1_loss()
        if (
            func not in _WATCHED
            or kwargs["reduction"] not in ("mean", "sum", "none")
            or kwargs.get("size_average") is not None
            or kwargs.get("reduce") is not None
        ):
            return func(*args, **kwargs)
        terms, reduction = func(*args, **kwargs | {"reduction": "none"}), kwargs["reduction"]
        target, weight = args[1], kwargs.get("weight")
        count: Any = terms.numel()
        if func in _ON_LABELS and not target.is_floating_point():
            labelled = target != kwargs["ignore_index"]
            count = (labelled if weight is None else weight[target.long() * labelled] * labelled).sum()
        elif weight is not None and func in (F.mse_loss, F.l1_loss):
            count = weight.sum()
        result = terms if reduction == "none" else terms.sum()
        if reduction == "mean":
            result = result / (count + (count == 0))  # torch's mean of nothing is NaN
        self.calls.append(_Call(args[0], terms, count, result, reduction, kwargs.get("ignore_index")))
        return result


def _weight_of_l1_loss() -> Tensor | None:
    """torch leaves it out when it hands the call to a mode, so it is read from that call's frame."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame.f_locals.get("weight") for frame in frames if frame.f_code is F.l1_loss.__code__)


class Scored(NamedTuple):
    """What a loss gave, and what it showed of the labels."""

    output: Output
    ignored: set[int]  # labels
    takes_logits: bool  # it passed the prediction, as it is, to a loss on class labels


def score(loss: LossFunction, prediction: Tensor, target: Tensor) -> Scored:
    """The loss may give a mean, a value per sample or element, a dict of such parts to add up, or an `Output`."""
    if torch.compiler.is_compiling():  # the compiler would show the mode other arguments
        return torch.compiler.disable(score)(loss, prediction, target)
    with _Watching() as watching:
        result = loss(prediction, target)
    on_labels = [call for call in watching.calls if call.ignored is not None]
    return Scored(
        result if isinstance(result, Output) else _as_sums(loss, result, watching.calls, len(target)),
        {call.ignored for call in on_labels if call.ignored is not None},
        any(call.input is prediction for call in on_labels),
    )


def _as_sums(loss: LossFunction, result: Any, calls: list[_Call], samples: int) -> Output:
    means = [call for call in calls if call.reduction == "mean"]
    # A mean over labels sets the count for all that is made from it. Another may be only a small part of the loss.
    leading = next((call for call in means if call.ignored is not None or call.result is result), None)
    count = leading.divisor if leading else samples

    def per_sample(values: Tensor) -> Tensor:
        """Shares of the part's mean times `count`."""
        call = next((call for call in calls if call.result is values), None)
        if call and call is leading and call.terms.shape[:1] == (samples,):
            return call.terms.reshape(samples, -1).sum(1)
        if values.ndim:
            values = values.reshape(samples, -1).mean(1)
        elif (call.reduction if call else getattr(loss, "reduction", None)) == "sum":
            values = values / samples
        return values.expand(samples) * (count / samples) if leading else values.expand(samples)

    if not isinstance(result, Mapping):
        return Output(per_sample(result), count)
    first, *rest = parts = [per_sample(part) for part in result.values()]
    return Output(
        sum(rest, first), count, parts={name: part.sum() for name, part in zip(result, parts, strict=True)}
    )


class MovedBuffers:
    """The buffers of a loss that training has moved. The others are settings, which a resume may change."""

    def __init__(self, loss: nn.Module) -> None:
        self._buffers = Buffers(loss, persistent_too=True)
        self._first = cloned(self._buffers.state_dict())

    def state_dict(self) -> State:
        return {
            name: now
            for name, now in self._buffers.state_dict().items()
            if not _same(now, self._first.get(name))
        }

    def load_state_dict(self, state: State) -> None:
        self._buffers.load_state_dict(self._first | state)


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else one.cpu().equal(other.cpu())


def warn_if_batching_matters(loss: LossFunction, prediction: Tensor, target: Tensor) -> None:
    """Scores a batch whole and in pieces. A hand-written masked mean differs, and so does a loss across samples."""

    def trial(piece: slice) -> Output:
        owners = dict(loss.named_modules()) if isinstance(loss, nn.Module) else {"": loss}
        found = AsFound({path: one for path, one in owners.items() if hasattr(one, "__dict__")})
        try:
            return score(loss, prediction[piece], target[piece]).output
        finally:
            found.put_back()

    def mean(*pieces: slice) -> float:
        outputs = [trial(piece) for piece in pieces]
        return sum(float(one.loss.sum()) for one in outputs) / sum(float(one.count) for one in outputs)

    if len(target) < 4:
        return
    try:
        with generators_preserved(target.device):
            whole, cuts = mean(slice(None)), (len(target) // 2, len(target) // 3 + 1)
            in_pieces = [mean(slice(cut), slice(cut, None)) for cut in cuts]
    except Exception:  # a loss need not take part of a batch
        return
    tolerance = 1e-2 if prediction.element_size() < 4 else 1e-5
    if others := [one for one in in_pieces if not math.isclose(whole, one, rel_tol=tolerance, abs_tol=1e-6)]:
        log.warning(
            "task.loss gives %.6g for a batch and %.6g over two pieces of it, so the results depend on the batch size. "
            "If it is a mean over some of the labels, return Output(their summed loss, their count) from it.",
            whole,
            others[0],
        )
