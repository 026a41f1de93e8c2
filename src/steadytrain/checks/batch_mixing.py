"""`batch-mixing`: in eval mode, a sample's output must not depend on the others in its batch."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from steadytrain.checks.bench import Result, found, inapplicable, ok
from steadytrain.checks.probing import UNREPEATABLE, Part, Pass, first_place, moves, repeats, run_pass
from steadytrain.contracts import Batch
from steadytrain.engine import Trainer
from steadytrain.errors import describe_error
from steadytrain.tensors import map_tensors


def check_batch_mixing(trainer: Trainer, batch: Batch) -> Result:
    """Checks that a sample's output stays the same when the rest of its batch changes.

    Copies of the sample take the others' places, which makes a valid batch of the same shape.
    """
    if (size := len(batch.samples)) < 2:
        return inapplicable("a batch has only one sample")
    plain, verdicts = run_pass(trainer, batch), []
    for row in dict.fromkeys((0, size // 2, size - 1)):
        altered = replace(batch, data=map_tensors(partial(_only, row, size), batch.data))
        part = partial(_row, row, size)
        try:
            verdicts.append(_is_mixed(plain, run_pass(trainer, altered), part))
        except Exception as error:
            return inapplicable(f"the task fails on a batch of equal samples, with {describe_error(error)}")
        if verdicts[-1] and not repeats(trainer, batch, plain):
            return inapplicable(UNREPEATABLE)
        if verdicts[-1]:
            place = first_place(run_pass(trainer, batch, part), run_pass(trainer, altered, part))
            return found(
                f"In eval mode, the output for sample {row} of a batch changes with the other samples. {place}",
                "Look for a view or reshape that should be a transpose, a missing batch_first=True, and a mean, "
                "softmax or norm over dim 0.",
            )
    if False not in verdicts:
        return inapplicable("no output or loss has a row for each sample that changes with its input")
    return ok(f"{len(verdicts)} samples keep their outputs when the rest of the batch changes")


def _only(row: int, size: int, tensor: Tensor) -> Tensor:
    return tensor[row].expand_as(tensor).clone() if tensor.shape[:1] == (size,) else tensor


def _row(row: int, size: int, tensor: Tensor) -> Tensor | None:
    if tensor.shape[:1] != (size,):
        return None
    return tensor[row, row] if tensor.shape == (size, size) else tensor[row]  # as of a contrastive model


def _is_mixed(before: Pass, after: Pass, part: Part) -> bool | None:
    """Returns whether the kept sample's results moved, or None if neither the outputs nor the loss can tell.

    A loss may compare samples, and an output may have time first. So if both can tell, both must have moved.
    """
    results = [
        [tensor for _, result in forward_pass.calls for tensor in result] for forward_pass in (before, after)
    ]
    of_model = [moves(old, new, part) for old, new in zip(*results, strict=False)]
    of_loss = [moves(before.output.loss, after.output.loss, part)]
    told = [any(verdicts) for verdicts in (of_model, of_loss) if set(verdicts) - {None}]
    return all(told) if told else None
