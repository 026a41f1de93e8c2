"""`steadytrain evaluate --pointer`: reads a split with any language model, and scores it with the cache pointer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import Batch, Shard
from steadytrain.data.text import RunningText
from steadytrain.engine.tags import mean_scalars, prefix_of
from steadytrain.errors import UsageError
from steadytrain.randomness import seed_everything
from steadytrain.tasks import Language
from steadytrain.tasks.pointer import Reading, best_pointer
from steadytrain.tensors import to_device
from steadytrain.tools.saved_run import SavedRun

_WINDOW = 2000
_MAX_BYTES = 4 * 2**30  # of a split's hidden states
_Calls = list[tuple[Tensor, Tensor]]  # an output layer's inputs and outputs


def score(
    run: SavedRun, split: str, window: int | None, theta: float | None, share: float | None
) -> dict[str, float]:
    """A theta or share of None is chosen on the validation split, whichever is scored."""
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
        tag.replace("/", "/pointer_"): one for tag, one in mean_scalars(prefix_of(split), sums, True).items()
    }
    return scores | {
        "pointer/window": pointer.window,
        "pointer/theta": pointer.theta,
        "pointer/lambda": pointer.share,
    }


@torch.no_grad()
def _read(run: SavedRun, split: str) -> Reading:
    seed_everything(0)  # as for any evaluation
    places, parts, device = [], [], next(run.model.parameters()).device
    stream = run.data.stream(split, run.config["seed"], Shard())
    with closing(stream), _output_layer_calls(run) as calls, run.rounding():
        for batch in stream.one_pass():
            if batch.fresh:
                run.task.reset()
            calls.clear()
            with run.autocast():
                arrays = run.task.step(run.model, to_device(batch.data, device)).arrays
            hidden = _hidden_states(calls, arrays)
            _check_size(4 * hidden.numel() * stream.length(0), split)
            counted = arrays["target"].cpu() >= 0  # the last row may end early
            places.append(_places(batch, counted.shape[1])[counted])
            parts.append([one.cpu()[counted] for one in (hidden.float(), arrays["target"], arrays["loss"])])
    order = torch.cat(places).argsort()
    return Reading(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))


def _places(batch: Batch, length: int) -> Tensor:
    """Each token's position in the text. A sample's index is that of its first."""
    return torch.tensor(batch.samples)[:, None] + torch.arange(length)


@contextmanager
def _output_layer_calls(run: SavedRun) -> Iterator[_Calls]:
    calls: _Calls = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
        calls[:] = [(inputs[0], logits)]

    with ExitStack() as hooks:
        for layer in run.model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features >= len(run.task.tokenizer):
                hooks.enter_context(layer.register_forward_hook(note))
        yield calls


def _hidden_states(calls: _Calls, arrays: Mapping[str, Any]) -> Tensor:
    """(batch, time, width). The layer may have seen time first; its likeliest tokens tell."""
    predictions = arrays["prediction"]
    if calls and calls[0][1].shape[:-1].numel() == predictions.numel():
        (hidden, logits), (rows, length) = calls[0], predictions.shape
        layouts = (
            lambda one: one.reshape(rows, length, -1),
            lambda one: one.reshape(length, rows, -1).transpose(0, 1),
        )
        likeliest = logits.argmax(-1)
        agreement = [(layout(likeliest)[..., 0] == predictions).float().mean().item() for layout in layouts]
        if max(agreement) > 0.9:
            return layouts[agreement.index(max(agreement))](hidden)
    raise UsageError(
        "--pointer needs a model whose logits come from one call of an nn.Linear, whose input it compares."
    )


def _check_size(size: int, split: str) -> None:
    if size > _MAX_BYTES:
        raise UsageError(
            f"--pointer holds a split's hidden states in memory, up to {_MAX_BYTES / 2**30:g} GB, "
            f"and those of {split} would take {size / 2**30:.3g} GB."
        )
