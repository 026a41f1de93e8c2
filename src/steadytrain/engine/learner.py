"""Gradients for one step, over its micro-batches and all processes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from steadytrain.contracts import Batch, Output, State
from steadytrain.engine.hardware import Precision, autocast
from steadytrain.engine.parallel import Parallel
from steadytrain.errors import UsageError
from steadytrain.tensors import local_part, to_device

# Processes must divide by the same number before they know the total. A typical one keeps fp16 in range.
_NOMINAL_COUNT = 256


class Measured(NamedTuple):
    loss: float
    grad_norm: float
    sums: dict[str, float]  # count, examples, loss, parts/*, and the task's metrics
    outputs: list[Output]  # this process's
    overflow: bool


def named_sums(output: Output) -> dict[str, Any]:
    sums = {"loss": output.loss, **output.metrics}
    for name, part in output.parts.items():
        sums[f"parts/{name}"] = part
    return sums


def read_sums(values: Sequence[Any], on_host: bool) -> list[float]:
    """The sum of each. On a GPU this is one transfer, and the only point at which the host waits."""
    if on_host:
        return [_host_sum(value) for value in values]
    tensors = [value.detach().sum().float() for value in values if isinstance(value, Tensor)]
    read = iter(torch.stack(tensors).tolist())
    return [next(read) if isinstance(value, Tensor) else float(value) for value in values]


def _host_sum(value: Any) -> float:
    if not isinstance(value, Tensor):
        return float(value)
    # Python adds up a batch's few numbers sooner than torch can be called.
    return (
        value.item() if not (axes := value.ndim) else sum(value.tolist()) if axes == 1 else value.sum().item()
    )


class LossScaler:
    """`torch.amp.GradScaler`'s rule on a host float: the norm already tells of overflow, without a second wait."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.scale = 2.0**16 if enabled else 1.0
        self._sound_steps = 0

    def can_shrink(self) -> bool:
        return self._enabled and self.scale > 1

    def update(self, overflow: bool) -> None:
        if self._enabled:
            self._sound_steps = 0 if overflow else self._sound_steps + 1
            if overflow or self._sound_steps % 2000 == 0:
                self.scale *= 0.5 if overflow else 2.0

    def state_dict(self) -> State:
        return {"scale": self.scale, "sound_steps": self._sound_steps} if self._enabled else {}

    def load_state_dict(self, state: State) -> None:
        if state and self._enabled:
            self.scale, self._sound_steps = state["scale"], state["sound_steps"]


class Learner:
    def __init__(
        self, parallel: Parallel, precision: Precision, clip_norm: float | None, compile: bool
    ) -> None:
        self._parallel, self._clip_norm = parallel, clip_norm
        self._task, self._device, self._processes = parallel.task, parallel.device, parallel.processes
        self._autocast = autocast(precision, self._device)
        self._on_host = self._device.type == "cpu"
        self._parameters = list(parallel.model.parameters())
        self._has_buffers = next(parallel.model.buffers(), None) is not None
        self._buffers_before: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._factor = 1.0
        self.module = torch.compile(parallel.module) if compile else parallel.module
        self.scaler = LossScaler(precision == "fp16")

    def compute_gradients(self, batches: Sequence[Batch]) -> Measured:
        for parameter in self._parameters:
            parameter.grad = None
        if self._has_buffers:
            self._buffers_before = [buffer.clone() for buffer in self._parallel.model.buffers()]
        outputs, unit = [], _NOMINAL_COUNT if self._processes.count > 1 else 0
        for batch in batches[:-1]:
            with self._parallel.accumulating():
                output, unit = self._backward(batch, unit)
            outputs.append(output)
        output, unit = self._backward(batches[-1], unit)
        outputs.append(output)
        sums, norm = self._add_up(batches, outputs)
        count = sums["count"]
        if count <= 0:
            raise UsageError("The task counted no tokens or samples in a whole step, so it has no mean loss.")
        # The gradients hold sum / unit, scaled, and averaged over the processes. This makes them sum / count.
        self._factor = unit * self._processes.count / (count * self.scaler.scale)
        loss, norm = sums["loss"] / count, norm * self._factor
        overflow = not math.isfinite(norm) and math.isfinite(loss) and self.scaler.can_shrink()
        return Measured(loss, norm, sums, outputs, overflow)

    def _backward(self, batch: Batch, unit: int) -> tuple[Output, int]:
        if batch.fresh:
            self._task.reset()
        data = batch.data if self._on_host else to_device(batch.data, self._device)
        with self._autocast:
            objective, output = self.module(data)
        unit = unit or max(1, output.count)
        weights = _filled(
            objective.shape, 0.0 if batch.filler else self.scaler.scale / unit, objective.dtype, self._device
        )
        # What `objective.backward(weights)` calls, after checks that import sympy: half as slow as torch itself.
        _engine_run_backward(
            (objective,), (weights,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
        return output, unit

    def _add_up(self, batches: Sequence[Batch], outputs: Sequence[Output]) -> tuple[dict[str, float], float]:
        self._grads = [grad for parameter in self._parameters if (grad := parameter.grad) is not None]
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
            values = [*map(_host_sum, tensors), *map(Tensor.item, norms)]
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

    def finish_gradients(self, norm: float) -> None:
        """Divides and clips in one pass, and in none if there is nothing to do."""
        factor = self._factor
        if self._clip_norm is not None and norm > self._clip_norm:
            factor *= self._clip_norm / (norm + 1e-6)
        if factor != 1:
            torch._foreach_mul_(self._grads, factor)

    def undo_forward(self) -> None:
        """A dropped batch must leave nothing behind in running statistics or carried state."""
        with torch.no_grad():
            for buffer, before in zip(self._parallel.model.buffers(), self._buffers_before, strict=False):
                if buffer.shape == before.shape:
                    buffer.copy_(before)
        self.reset_task()

    def reset_task(self) -> None:
        self._task.reset()


@functools.lru_cache(maxsize=8)
def _filled(shape: torch.Size, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


def _norms(grads: list[Tensor]) -> Sequence[Tensor]:
    if not grads:
        raise UsageError("No parameter got a gradient: the loss does not depend on the model.")
    return torch._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
