"""Reruns the steps up to an incident, and says what went wrong in it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import Batch
from steadytrain.engine.learner import Measured
from steadytrain.engine.recorder import sample_losses, worst_first
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import UsageError
from steadytrain.runs.folder import step_folders
from steadytrain.runs.incidents import read_incident
from steadytrain.runs.snapshots import snapshot
from steadytrain.runs.storage import read_state
from steadytrain.tensors import tensors_in, whole

_FAR_ABOVE = 10
_SHOWN = 5

# The largest magnitude that passed through each module, in the order of execution.
_Peaks = dict[str, dict[str, float]]


def replay(trainer: Trainer, incident: Path) -> str:
    """The trainer must write to a scratch folder."""
    report = read_incident(incident)
    step = report["step"]
    states = {at: path for at, path in step_folders(incident / "states").items() if at < step}
    if not states:
        raise UsageError(f"{incident} holds no state from before step {step}.")
    # Two steps back if possible, to have an ordinary step to compare with.
    start = max((at for at in states if at < step - 1), default=step - 1)
    torch.set_num_threads(report["threads"])
    if trainer.recorder:
        trainer.recorder.incidents = None
    trainer.keeper.load(read_state(states[start]))
    vars(trainer.ledger).update(report["ledger"])
    trainer.check()
    trainer.start_policies()
    _advance_to(trainer, step - 2)
    before = snapshot(trainer.registry.state_dict())

    # Once untouched, for the verdict; then again with hooks, which compiled code would not see.
    _advance_to(trainer, step - 1)
    _, measured = _gradients(trainer)
    recorded = float(report["loss"])
    same = measured.loss == recorded or (math.isnan(measured.loss) and math.isnan(recorded))

    trainer.registry.load_state_dict(before)
    trainer.keeper.drive()
    trainer.learner.module = trainer.parallel.module
    with _watching(trainer.parallel.model) as earlier:
        _advance_to(trainer, step - 1)
    with _watching(trainer.parallel.model) as peaks:
        batches, hooked = _gradients(trainer)
    return "\n".join(
        [
            f"Incident at step {step}: {report['reason']}",
            f"Replayed from step {start}: loss {measured.loss!r}, recorded {recorded!r}: "
            + ("bit-identical." if same else "DIFFERENT, so what follows may not describe the incident."),
            *_describe_samples(trainer, batches, hooked),
            *(_first_wild(kind, peaks[kind], earlier[kind]) for kind in ("output", "gradient")),
            *_largest_gradients(trainer.parallel.model, hooked.grad_norm),
        ]
    )


def _advance_to(trainer: Trainer, step: int) -> None:
    while trainer.progress.step < step or trainer.progress.phase == "validate":
        if trainer.at_limit() or trainer.advance():
            raise UsageError(
                f"The replay ended at step {trainer.progress.step}, before the incident: it is not exact."
            )


def _gradients(trainer: Trainer) -> tuple[list[Batch], Measured]:
    trainer.epochs.begin_if_due()
    batches = trainer.stepper.fetch()
    trainer.stepper.announce({})
    return batches, trainer.learner.compute_gradients(batches)


@contextmanager
def _watching(model: nn.Module) -> Iterator[_Peaks]:
    peaks: _Peaks = {"output": {}, "gradient": {}}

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


def _first_wild(kind: str, peaks: dict[str, float], earlier: dict[str, float]) -> str:
    for name, peak in peaks.items():
        if peak == math.inf:
            return f"First module with a non-finite {kind}: {name}"
        if peak > _FAR_ABOVE * earlier.get(name, math.inf) > 0:
            return f"First module with its {kind} far above the previous step's: {name}, {peak:.3g} after {earlier[name]:.3g}"
    if not earlier:
        return f"No module's {kind} was non-finite, and there is no previous step to compare with."
    return f"No module's {kind} was non-finite or over {_FAR_ABOVE} times the previous step's."


def _describe_samples(trainer: Trainer, batches: list[Batch], measured: Measured) -> list[str]:
    texts: dict[int, str] = {}
    broken = set()
    for batch in batches:
        texts.update(zip(batch.samples, trainer.parallel.task.describe(batch.data), strict=False))
        for tensor in tensors_in(batch.data):
            if tensor.shape[:1] == (len(batch.samples),):
                rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[:, 0]
                broken |= {batch.samples[row] for row in rows.tolist()}
    mine = [((sample, texts.get(sample, "")), loss) for sample, loss in sample_losses(batches, measured)]
    everyone = trainer.parallel.processes.gather((mine, broken))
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


def _largest_gradients(model: nn.Module, total: float) -> list[str]:
    norms = {
        name: whole(weight.grad).double().norm().item()
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }
    # The gradients have not yet been divided by the count, but their total norm is known.
    raw_total = math.hypot(*norms.values())
    scale = total / raw_total if 0 < raw_total < math.inf and math.isfinite(total) else 1.0
    largest = worst_first(list(norms.items()))[:_SHOWN]
    return [
        "Parameters with the largest gradients:",
        *(f"  {name}: {norm * scale:.4g}" for name, norm in largest),
    ]
