"""Says what went wrong in a step: which samples, which module, which parameters."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import Batch, StepResult, Task
from steadytrain.hardware.processes import Processes
from steadytrain.tensors import tensors_in, whole

_FAR_ABOVE = 10
_SHOWN = 5

# The largest magnitude that passed through each module, in the order of execution.
Peaks = dict[str, dict[str, float]]


def sample_losses(batches: Sequence[Batch], result: StepResult) -> list[tuple[int, float]]:
    """Returns this process's (sample, summed loss) pairs, from the batches that have a loss for each sample."""
    return [
        pair
        for batch, output in zip(batches, result.outputs, strict=True)
        if not batch.filler and output.loss.shape == (len(batch.samples),)
        for pair in zip(batch.samples, output.loss.tolist(), strict=True)
    ]


def worst_first(pairs: Sequence[tuple[Any, float]]) -> list[tuple[Any, float]]:
    """Sorts (name, number) pairs from the highest number down, with the non-finite ones first."""
    return sorted(pairs, key=lambda pair: -pair[1] if math.isfinite(pair[1]) else -math.inf)


@contextmanager
def watching(model: nn.Module) -> Iterator[Peaks]:
    """Records the largest magnitude of each module's output and of its gradient, in passes that have gradients."""
    peaks: Peaks = {"output": {}, "gradient": {}}

    def note(kind: str, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.numel():
            peak = tensor.detach().abs().max().item()
            peaks[kind][name] = max(peaks[kind].get(name, 0.0), peak if math.isfinite(peak) else math.inf)

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
            if tensor.is_floating_point():
                note("output", name, tensor)
                if tensor.requires_grad:
                    tensor.register_hook(partial(note, "gradient", name))

    handles = [
        module.register_forward_hook(partial(hook, f"{name or 'model'} ({type(module).__name__})"))
        for name, module in model.named_modules()
    ]
    yield peaks
    for handle in handles:
        handle.remove()


def first_wild(kind: str, peaks: dict[str, float], earlier: dict[str, float]) -> str:
    """Returns a sentence that names the first module whose peak is non-finite, or far above the `earlier` one."""
    for name, peak in peaks.items():
        if peak == math.inf:
            return f"First module with a non-finite {kind}: {name}"
        if peak > _FAR_ABOVE * earlier.get(name, math.inf) > 0:
            return f"First module with its {kind} far above the previous step's: {name}, {peak:.3g} after {earlier[name]:.3g}"
    if not earlier:
        return f"No module's {kind} was non-finite, and there is no previous step to compare with."
    return f"No module's {kind} was non-finite or over {_FAR_ABOVE} times the previous step's."


def describe_samples(
    task: Task, processes: Processes, batches: Sequence[Batch], result: StepResult
) -> list[str]:
    """Returns lines that name the samples with non-finite data or the highest loss. All processes must call it."""
    texts: dict[int, str] = {}
    broken = set()
    for batch in batches:
        texts.update(zip(batch.samples, task.describe(batch.data), strict=False))
        for tensor in tensors_in(batch.data):
            if tensor.shape[:1] == (len(batch.samples),):
                rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[:, 0]
                broken |= {batch.samples[row] for row in rows.tolist()}
    mine = [((sample, texts.get(sample, "")), loss) for sample, loss in sample_losses(batches, result)]
    everyone = processes.gather((mine, broken))
    lines = [f"Non-finite data in sample {sample}" for _, samples in everyone for sample in sorted(samples)]
    worst = worst_first([pair for pairs, _ in everyone for pair in pairs])
    if len({repr(loss) for _, loss in worst}) < min(2, len(worst)) or not worst:
        return [
            *lines,
            "The losses do not tell the samples apart; the loss should give one value per sample.",
        ]
    lines.append("Samples with the highest loss:")
    for (sample, text), loss in worst[:_SHOWN]:
        lines.append(f"  sample {sample}: {loss:.6g}" + (f"  {text[:100]!r}" if text else ""))
    return lines


def largest_gradients(model: nn.Module, among: Collection[Tensor], total: float) -> list[str]:
    """Returns lines that name the parameters with the largest gradients, scaled to the overall norm `total`."""
    norms = {
        name: whole(weight.grad).cpu().double().norm().item()
        for name, weight in model.named_parameters()
        if weight in among and weight.grad is not None
    }
    # The gradients may not yet be divided by the count, but their total norm is known.
    raw_total = math.hypot(*norms.values())
    scale = total / raw_total if 0 < raw_total < math.inf and math.isfinite(total) else 1.0
    largest = worst_first(list(norms.items()))[:_SHOWN]
    return [
        "Parameters with the largest gradients:",
        *(f"  {name}: {norm * scale:.4g}" for name, norm in largest),
    ]
