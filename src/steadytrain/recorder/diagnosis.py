"""Says what went wrong in a step: which samples, which layer or module, which parameters."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import Batch, StepResult, Task
from steadytrain.hardware.processes import Processes
from steadytrain.loggers.curves import Curve
from steadytrain.tensors import tensors_in, whole

_FAR_ABOVE = 10
_SHOWN = 5
RECENT = 20  # logged steps, whose median is a layer's usual value
TELLING = ("layers/peak/", "layers/gradient/")  # the tags from which `layer_of_spike` tells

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


def _is_wild(value: float, earlier: Sequence[float]) -> bool:
    """Returns whether a value is far above the median of the earlier ones, or non-finite where that is not usual."""
    usual = median(old if math.isfinite(old) else math.inf for old in earlier) if earlier else math.nan
    return value > _FAR_ABOVE * usual > 0 if math.isfinite(value) else usual != math.inf


def layers_in(tags: Iterable[str]) -> list[str]:
    """Returns the layers that tags such as layers/peak/NAME_step name, in the order in which they were logged."""
    parts = (tag.split("/", 2) for tag in tags if tag.startswith("layers/") and tag.endswith("_step"))
    return list(dict.fromkeys(part[2].removesuffix("_step") for part in parts if len(part) == 3))


def layer_of_spike(curves: Mapping[str, Curve], step: int) -> str | None:
    """Returns the first layer whose output is wild at this step, or else the last whose gradient is, or else None.

    A wild output spreads to the layers after it, and a wild gradient to those before it.
    """
    layers = layers_in(curves)
    for prefix, in_order in zip(TELLING, (layers, layers[::-1]), strict=True):
        for layer in in_order:
            if (curve := curves.get(f"{prefix}{layer}_step")) and step in curve.steps:
                *earlier, value = curve.values[curve.steps <= step][-RECENT - 1 :].tolist()
                if _is_wild(value, earlier):
                    return layer
    return None


def first_wild(kind: str, peaks: dict[str, float], earlier: dict[str, float]) -> str:
    """Returns a sentence that names the first module whose peak is non-finite, or far above the `earlier` one.

    Gradients come in the order of the backward pass, so this follows the same rule as `layer_of_spike`.
    """
    for name, peak in peaks.items():
        if not _is_wild(peak, [earlier[name]] if name in earlier else []):
            continue
        if peak == math.inf:
            return f"First module with a non-finite {kind}: {name}"
        return f"First module with its {kind} far above the previous step's: {name}, {peak:.3g} after {earlier[name]:.3g}"
    if not earlier:
        return f"No module's {kind} was non-finite, and there is no previous step to compare with."
    return f"No module's {kind} became non-finite, or rose to over {_FAR_ABOVE} times the previous step's."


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
