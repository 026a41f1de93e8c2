"""`steadytrain evaluate --pointer`: reads a split with any language model, and scores it with the cache pointer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.contracts import Batch, Shard
from steadytrain.data.text import RunningText
from steadytrain.engine.tags import mean_scalars, prefix_of
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import seed_everything
from steadytrain.launch.saved_run import SavedRun
from steadytrain.tasks import Language
from steadytrain.tasks.pointer import Reading, best_pointer
from steadytrain.tensors import to_device

_WINDOW = 2000
_MAX_BYTES = 4 * 2**30  # of a split's hidden states


class _Call(NamedTuple):
    """The input and output of the latest call of a layer that may be the output layer."""

    hidden: Tensor
    logits: Tensor


class _Source(NamedTuple):
    """The output layer, whose inputs are the hidden states, and the order of their axes."""

    layer: nn.Module
    is_time_first: bool

    def by_token(self, values: Tensor, shape: torch.Size) -> Tensor:
        """Returns the values as (batch, time, width), for targets of this `shape`."""
        rows, length = shape
        return (
            values.reshape(length, rows, -1).transpose(0, 1)
            if self.is_time_first
            else values.reshape(rows, length, -1)
        )


def score(
    run: SavedRun, split: str, window: int | None, theta: float | None, share: float | None
) -> dict[str, float]:
    """Returns a split's scores with the cache pointer, and the pointer's settings, by tag.

    A `theta` or `share` of None is tuned on the validation split, whichever split is scored.
    """
    if not (isinstance(run.task, Language) and isinstance(run.data, RunningText)):
        raise UsageError(
            "--pointer needs task=language on running text, as data=text gives it, "
            f"not {type(run.task).__name__} on {type(run.data).__name__}."
        )
    reading = _read(run, split)
    tuned_on = reading
    if split != "valid" and None in (theta, share):
        run.check_split("valid")
        tuned_on = _read(run, "valid")
    pointer = best_pointer(tuned_on, window or _WINDOW, theta, share)
    sums = {"loss": pointer.loss(reading), "count": 1.0}
    scores = {
        tag.replace("/", "/pointer_"): value
        for tag, value in mean_scalars(prefix_of(split), sums, True).items()
    }
    return scores | {
        "pointer/window": pointer.window,
        "pointer/theta": pointer.theta,
        "pointer/lambda": pointer.share,
    }


@torch.no_grad()
def _read(run: SavedRun, split: str) -> Reading:
    """Runs the model over a split, and returns each token's hidden state, target and loss, in the text's order."""
    seed_everything(0)  # as for any evaluation
    places, parts, device = [], [], next(run.model.parameters()).device
    source = None
    stream = run.data.stream(split, run.config["seed"], Shard())
    with closing(stream), _output_layer_calls(run) as calls, run.rounding():
        for batch in stream.one_pass():
            if batch.fresh:
                run.task.reset()
            calls.clear()
            with run.autocast():
                arrays = run.task.step(run.model, to_device(batch.data, device)).arrays
            source = source or _find_source(calls, arrays)
            hidden = source.by_token(calls[source.layer].hidden, arrays["target"].shape)
            _check_size(4 * hidden.numel() * (stream.length(0) or 0), split)
            counted = arrays["target"].cpu() >= 0  # the last row may end early
            places.append(_places(batch, counted.shape[1])[counted])
            parts.append(
                [array.cpu()[counted] for array in (hidden.float(), arrays["target"], arrays["loss"])]
            )
    order = torch.cat(places).argsort()
    return Reading(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))


def _places(batch: Batch, length: int) -> Tensor:
    """Returns each token's position in the text. A sample's index is the position of its first token."""
    return torch.tensor(batch.samples)[:, None] + torch.arange(length)


@contextmanager
def _output_layer_calls(run: SavedRun) -> Iterator[dict[nn.Module, _Call]]:
    """Records the latest call of each linear layer, or adapter around one, that is as wide as the vocabulary."""
    calls: dict[nn.Module, _Call] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor], logits: Tensor) -> None:
        calls[layer] = _Call(next(chain(inputs, named.values())), logits)

    with ExitStack() as hooks:
        for layer in run.model.modules():
            if getattr(layer, "out_features", 0) >= len(run.task.tokenizer):
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        yield calls


def _find_source(calls: Mapping[nn.Module, _Call], arrays: Mapping[str, Any]) -> _Source:
    """Returns the layer whose logits come nearest to the task's losses. The model may still cap or scale them."""
    targets, errors = arrays["target"], {}
    for layer, is_time_first in product(calls, (False, True)):
        source, logits = _Source(layer, is_time_first), calls[layer].logits
        if isinstance(logits, Tensor) and logits.shape[:-1].numel() == targets.numel():
            logits = source.by_token(logits, targets.shape).float()
            if (logits.argmax(2) == arrays["prediction"]).float().mean() > 0.9:
                losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
                errors[source] = (losses - arrays["loss"]).abs().mean().item()
    if not errors:
        raise UsageError(
            "--pointer needs a model whose logits come from one call of an nn.Linear, whose input it compares. "
            "To tie the output layer, give such a layer the embedding's weight."
        )
    return min(errors, key=errors.__getitem__)


def _check_size(size: int, split: str) -> None:
    if size > _MAX_BYTES:
        raise UsageError(
            f"--pointer holds a split's hidden states in memory, up to {_MAX_BYTES / 2**30:g} GB, "
            f"and those of {split} would take {size / 2**30:.3g} GB."
        )
