"""`future-leak`: a causal model's output must not depend on later tokens."""

import math
import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from steadytrain.boundary.outputs import is_from_transformers
from steadytrain.checks.bench import Result, found, inapplicable, ok
from steadytrain.checks.probing import UNREPEATABLE, Part, Pass, first_place, moves, repeats, run_pass
from steadytrain.contracts import Batch
from steadytrain.engine import Trainer
from steadytrain.state import modes
from steadytrain.tasks import Language, Translation
from steadytrain.tensors import map_tensors, tensors_in

_SHORTEST = 3


def check_future_leak(trainer: Trainer, batch: Batch) -> Result:
    """Checks that outputs stay the same when later tokens change, in eval mode and then in training mode."""
    with modes.evaluating(trainer.model):
        result = _probe(trainer, batch, "The")
    if result.verdict != "ok":
        return result
    in_training = _probe(trainer, batch, "In training mode only, the")
    if in_training.verdict == "does not apply":
        return ok(f"in eval mode, {result.text}. In training mode, {in_training.text}")
    return in_training


def _probe(trainer: Trainer, batch: Batch, opening: str) -> Result:
    """Alters the tokens after a few positions, and sees whether the outputs up to there move.

    Our own tasks give a loss for each position. With another task, the model's arguments are altered, and its
    results are read.
    """
    task, plain = trainer.task, run_pass(trainer, batch)
    field = {Language.step: "input", Translation.step: "target"}.get(type(task).step)
    sequence = batch.data[field] if field else _predicted_sequence(trainer, batch, plain)
    if sequence is None:
        return inapplicable("no target is the model's input moved by one position, so it need not be causal")
    if (length := sequence.shape[1]) < _SHORTEST:
        return inapplicable(f"the first batch's sequences have only {length} positions")

    def run_altered(cut: int, part: Part | None = None) -> Pass:
        if field:
            return run_pass(
                trainer, replace(batch, data={**batch.data, field: _other_after(cut, sequence)}), part
            )
        return run_pass(trainer, batch, part, partial(map_tensors, partial(_altered_if, sequence, cut)))

    def outputs(forward_pass: Pass) -> list[Tensor]:
        return [forward_pass.output.arrays["loss"]] if field else forward_pass.calls[0][1][:1]

    verdicts = []
    for cut in dict.fromkeys((0, (length - 1) // 2, length - 2)):
        part = partial(_up_to, cut, sequence.shape[:2])
        verdicts += [
            moves(*pair, part) for pair in zip(outputs(plain), outputs(run_altered(cut)), strict=True)
        ]
        if True in verdicts and not repeats(trainer, batch, plain):
            return inapplicable(UNREPEATABLE)
        if True in verdicts:
            place = first_place(run_pass(trainer, batch, part), run_altered(cut, part))
            return found(
                f"{opening} output up to position {cut} changes with the tokens after it. {place}",
                "Look for a missing or shifted causal mask, a convolution padded on both sides, a bidirectional "
                "layer, and a mean or norm over time, as in a batch norm.",
            )
    if False not in verdicts:
        return inapplicable(
            "the model returns nothing with the input's batch and time axes that changes with it"
        )
    return ok(f"outputs keep their values when later tokens change, at {len(verdicts)} of {length} positions")


def _predicted_sequence(trainer: Trainer, batch: Batch, plain: Pass) -> Tensor | None:
    """Returns the model's (batch, time, ...) argument whose next values the batch also holds, as targets."""
    model = trainer.model
    given = [tensor for tensor in tensors_in(plain.calls[0][0]) if tensor.ndim >= 2] if plain.calls else []
    if given and is_from_transformers(model) and re.search("CausalLM|LMHead", type(model).__name__):
        return given[0]
    for sequence in given:
        following = sequence[:, 1:].cpu()
        for other in tensors_in(batch.data):
            shifted = [other[:, :-1], other[:, 1:-1]] if other.ndim >= 2 else []
            is_varied = not torch.equal(following, sequence[:, :-1].cpu())
            if is_varied and any(_agree(targets, following) for targets in shifted):
                return sequence
    return None


def _agree(targets: Tensor, following: Tensor) -> bool:
    """Returns whether nearly all targets equal the following inputs. Negative targets are padding, and skipped."""
    if targets.shape != following.shape:
        return False
    counted = targets >= (-math.inf if targets.is_floating_point() else 0)
    return bool(counted.any()) and (targets == following)[counted].float().mean().item() > 0.9


def _other_after(cut: int, sequence: Tensor) -> Tensor:
    """Returns the sequence with other values after position `cut`. They come from the batch, so they are valid."""
    altered, values = sequence.clone(), sequence.flatten(0, 1)
    drawn = torch.randperm(len(values), generator=torch.Generator().manual_seed(cut))
    altered[:, cut + 1 :] = values[drawn].view_as(altered)[:, cut + 1 :]
    return altered


def _altered_if(sequence: Tensor, cut: int, tensor: Tensor) -> Tensor:
    is_it = (tensor.shape, tensor.dtype) == (sequence.shape, sequence.dtype) and torch.equal(tensor, sequence)
    return _other_after(cut, tensor) if is_it else tensor


def _up_to(cut: int, batch_and_time: tuple[int, ...], tensor: Tensor) -> Tensor | None:
    size, length = batch_and_time
    if tensor.shape[:1] != (size,) or length not in tensor.shape[1:3]:
        return None
    if tensor.shape[1:3] == (length, length):  # time may be either
        return tensor[:, : cut + 1, : cut + 1]
    return tensor.narrow(tensor.shape.index(length, 1), 0, cut + 1)
