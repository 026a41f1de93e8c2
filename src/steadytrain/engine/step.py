"""One step: zero, forward, backward, clip, step and schedule, over its batches and all processes."""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from steadytrain.contracts import Batch, Output, StepResult
from steadytrain.engine.hardware import LossScaler, Precision, autocast
from steadytrain.engine.optimizers import ScheduledOptimizer
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.sums import named_sums, read_sums
from steadytrain.errors import UsageError
from steadytrain.recorder.verdicts import Verdict
from steadytrain.tensors import local_part, to_device

# Processes must divide by the same number before they know the total. A typical one keeps fp16 in range.
_NOMINAL_COUNT = 256


class Step:
    """Turns a step's batches into an update of the weights, unless the judge objects."""

    def __init__(self, parallel: Parallel, optimizer: ScheduledOptimizer, precision: Precision) -> None:
        self.task, self.model, self.scaler = parallel.task, parallel.model, LossScaler(precision == "fp16")
        self._parallel, self._processes, self._optimizer = parallel, parallel.processes, optimizer
        self._autocast, self._on_host = autocast(precision, parallel.device), parallel.device.type == "cpu"
        self._has_buffers = next(self.model.buffers(), None) is not None
        self._buffers_before: list[Tensor] = []
        self.lr: float | None = None  # of this step's update, if it was made

    def run(
        self, batches: Sequence[Batch], judge: Callable[[StepResult], Verdict], lr_cut: float = 1.0
    ) -> Verdict:
        self.batches, self.lr = batches, None
        self.batch_scale = (
            batches[0].lr_scale if len(batches) == 1 else fmean(batch.lr_scale for batch in batches)
        )
        self.result = self.gradients(batches)
        verdict = judge(self.result)
        self.scaler.update(self.result.overflow)
        if verdict.drops_update:
            self.undo_forward()
        elif not self.result.overflow:
            self.apply(self.batch_scale * lr_cut)
        self.schedule()
        return verdict

    def gradients(self, batches: Sequence[Batch]) -> StepResult:
        for parameter in self._optimizer.parameters:
            parameter.grad = None
        if self._has_buffers:
            self._buffers_before = [buffer.clone() for buffer in self.model.buffers()]
        outputs, unit = [], _NOMINAL_COUNT if self._processes.count > 1 else 0
        for batch in batches[:-1]:
            with self._parallel.accumulating():
                output, unit = self._forward_and_backward(batch, unit)
            outputs.append(output)
        output, unit = self._forward_and_backward(batches[-1], unit)
        outputs.append(output)
        sums, norm = self._add_up(batches, outputs)
        count = sums["count"]
        if count <= 0:
            raise UsageError("The task counted no tokens or samples in a whole step, so it has no mean loss.")
        # The gradients hold sum / unit, scaled, and averaged over the processes. This makes them sum / count.
        self._factor = unit * self._processes.count / (count * self.scaler.scale)
        loss, norm = sums["loss"] / count, norm * self._factor
        overflow = not math.isfinite(norm) and math.isfinite(loss) and self.scaler.can_shrink()
        return StepResult(loss, norm, sums, outputs, overflow)

    def apply(self, lr_scale: float) -> None:
        optimizer, norm, factor = self._optimizer, self.result.grad_norm, self._factor
        if optimizer.clip_norm is not None and norm > optimizer.clip_norm:
            factor *= optimizer.clip_norm / (norm + 1e-6)
        if factor != 1:  # divides and clips in one pass
            torch._foreach_mul_(self._grads, factor)
        scheduled = optimizer.scale_rates(lr_scale)
        optimizer.optimizer.step()
        self.lr = float(optimizer.optimizer.param_groups[0]["lr"])
        optimizer.restore_rates(scheduled)

    def schedule(self) -> None:
        self._optimizer.scheduler.step_finished()

    def _forward_and_backward(self, batch: Batch, unit: int) -> tuple[Output, int]:
        if batch.fresh:
            self.task.reset()
        data = batch.data if self._on_host else to_device(batch.data, self._parallel.device)
        with self._autocast:
            objective, output = self._parallel.forward()(data)
        unit = unit or max(1, output.count)
        weights = _filled(
            objective.shape,
            0.0 if batch.filler else self.scaler.scale / unit,
            objective.dtype,
            self._parallel.device,
        )
        # What `objective.backward(weights)` calls, after checks that import sympy: half as slow as torch itself.
        _engine_run_backward(
            (objective,), (weights,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
        return output, unit

    def _add_up(self, batches: Sequence[Batch], outputs: Sequence[Output]) -> tuple[dict[str, float], float]:
        self._grads = [
            grad for parameter in self._optimizer.parameters if (grad := parameter.grad) is not None
        ]
        if self._parallel.shards_gradients:
            self._grads = [local_part(grad) for grad in self._grads]
        sums = {"count": 0.0, "examples": 0.0}
        names: list[str] = []
        tensors: list[Any] = []
        for batch, output in zip(batches, outputs, strict=True):
            named = named_sums(output)
            names += named
            # Every process must report the same names.
            tensors += [0.0] * len(named) if batch.filler else named.values()
            if not batch.filler:
                sums["count"] += output.count
                sums["examples"] += len(batch.samples)
        norms = _norms(self._grads)
        if self._on_host:
            values = [*read_sums(tensors, on_host=True), *map(Tensor.item, norms)]
        else:
            values = read_sums([*tensors, torch.linalg.vector_norm(torch.stack(list(norms)))], on_host=False)
        for name, value in zip(names, values, strict=False):
            sums[name] = sums.get(name, 0.0) + value
        norm = math.hypot(*values[len(names) :])
        if self._processes.count > 1:
            mine = norm * norm if self._parallel.shards_gradients or self._processes.is_main else 0.0
            *totals, squares = self._processes.sum([*sums.values(), mine])
            sums, norm = dict(zip(sums, totals, strict=True)), math.sqrt(squares)
        return sums, norm

    def undo_forward(self) -> None:
        """A dropped batch must leave nothing behind in running statistics or carried state."""
        with torch.no_grad():
            for buffer, before in zip(self.model.buffers(), self._buffers_before, strict=False):
                if buffer.shape == before.shape:
                    buffer.copy_(before)
        self.task.reset()


@functools.lru_cache(maxsize=8)
def _filled(shape: torch.Size, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


def _norms(grads: list[Tensor]) -> Sequence[Tensor]:
    if not grads:
        raise UsageError("No parameter got a gradient: the loss does not depend on the model.")
    return torch._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
