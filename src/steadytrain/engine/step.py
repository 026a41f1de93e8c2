"""One step: zero, forward, backward, clip, step and schedule, over its batches and all processes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from steadytrain.contracts import MAIN, Batch, Loss, Output, State, StepResult, Update
from steadytrain.engine.hardware import LossScaler, Precision, autocast
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.engine.parallel import Parallel
from steadytrain.engine.sums import add_up
from steadytrain.errors import UsageError
from steadytrain.recorder.verdicts import ACCEPT, Verdict
from steadytrain.tensors import cloned, local_part, to_device

Judge = Callable[[StepResult], Verdict]
_Chosen = Mapping[str, ScheduledOptimizer]

# Processes must divide by the same number before they know the total. A typical one keeps fp16 in range.
_NOMINAL_COUNT = 256


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""


class Step:
    """Carries out what an `Update` asks: `contracts.Step`. No gradients reach the weights without the judge's leave."""

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        update: Update,
        precision: Precision,
        find_anomalies: bool,
    ) -> None:
        if not isinstance(update, Update):
            raise UsageError("update._target_ must be a subclass of steadytrain.contracts.Update.")
        self.task, self.model = parallel.task, parallel.model
        self.optimizers: Sequence[str] = tuple(optimizers)
        self.update, self._find_anomalies = update, find_anomalies
        self.scaler = LossScaler(
            precision == "fp16" and not find_anomalies
        )  # its overflows would pass for them
        # Then no one looks at the gradients before `apply`, which saves two passes over them.
        self.is_plain = type(update).__call__ is Update.__call__
        self._parallel, self._all = parallel, optimizers
        self._autocast, self._on_host = autocast(precision, parallel.device), parallel.device.type == "cpu"
        self._has_buffers = next(self.model.buffers(), None) is not None
        self._buffers_before: list[Tensor] = []
        if not self.is_plain:
            parallel.allow_any_update()

    def run(self, number: int, batches: Sequence[Batch], judge: Judge, lr_cut: float = 1.0) -> Verdict:
        self._take(number, batches, judge, lr_cut)
        self.scaler.update(self._overflowed)
        if self._verdict.drops_update:
            self.undo_forward()
        self.schedule()
        return self._verdict

    def rehearse(self, batches: Sequence[Batch]) -> None:
        """Runs the update as for a first step, but moves no optimizer."""
        self._take(1, batches, None, 1.0)
        self.undo_forward()

    def _take(self, number: int, batches: Sequence[Batch], judge: Judge | None, lr_cut: float) -> None:
        self.number, self.batches, self._judge = number, batches, judge
        self.batch_scale = (
            batches[0].lr_scale if len(batches) == 1 else fmean(one.lr_scale for one in batches)
        )
        self._lr_scale, self._verdict, self._overflowed = self.batch_scale * lr_cut, ACCEPT, False
        # By optimizer: the first result, which is the one reported; the norm and the rates of its update.
        self.results: dict[str, StepResult] = {}
        self.norms: dict[str, float] = {}
        self.rates: dict[str, dict[str, float]] = {}
        self.judged: list[StepResult] = []
        self._latest: dict[str, StepResult] = {}
        self._grads: dict[str, list[Tensor]] = {}
        self._carried: dict[Loss | None, State] = {}
        if self._has_buffers:
            self._buffers_before = [buffer.clone() for buffer in self.model.buffers()]
        if self._find_anomalies:
            with torch.autograd.set_detect_anomaly(True):
                self.update(self)
        else:
            self.update(self)
        if not self.results:
            raise UsageError(f"{type(self.update).__name__} did not call step.gradients in step {number}.")
        if not self.judged:
            self._passes(next(iter(self.results.values())))

    # What an update calls

    def gradients(self, loss: Loss | None = None, of: str | Sequence[str] = MAIN) -> StepResult:
        chosen, processes = self._choose(of), self._parallel.processes.count
        for optimizer in chosen.values():
            for parameter in optimizer.parameters:
                parameter.grad = None
        if not self.is_plain:
            self._rewind_task_if_repeated(loss)
        others = self._trainable_besides(chosen) if chosen is not self._all else ()
        for parameter in others:
            parameter.requires_grad = False
        outputs, unit = self._forward_and_backward(loss)
        for parameter in others:
            parameter.requires_grad = True

        sums, norms = add_up(self.batches, outputs, self._gather(chosen), self._parallel, not self.is_plain)
        if (count := sums["count"]) <= 0:
            raise UsageError("The task counted no tokens or samples in a whole step, so it has no mean loss.")
        # The gradients hold sum / unit, scaled, and averaged over the processes. This makes them sum / count.
        self._factor = factor = unit * processes / (count * self.scaler.scale)
        for name, norm in zip(chosen, norms, strict=True):
            self.norms[name] = norm * factor
            if not self.is_plain:
                _multiply(self._grads[name], factor)
        mean, norm, names = sums["loss"] / count, math.hypot(*norms) * factor, tuple(chosen)
        objective = sums.pop("objective/", sums["loss"]) / count
        result = StepResult(mean, objective, norm, sums, outputs, names, self._is_overflow(mean, norm))
        self.results.setdefault(names[0], result)
        for name in names:
            self._latest[name] = result
        return result

    def _forward_and_backward(self, loss: Loss | None) -> tuple[list[Output], int]:
        parallel = self._parallel
        outputs: list[Output] = []
        forward, unit = parallel.forward(), _NOMINAL_COUNT if parallel.processes.count > 1 else 0
        for batch in self.batches:
            if batch.fresh:
                self.task.reset()
            data = batch.data if self._on_host else to_device(batch.data, parallel.device)
            with parallel.accumulating(len(outputs) + 1 < len(self.batches)):
                with self._autocast:
                    objective, output = forward(data, loss)
                unit = unit or max(1, output.count)
                _backward(objective, 0.0 if batch.filler else self.scaler.scale / unit, parallel.device)
            outputs.append(output)
        return outputs, unit

    def apply(self, of: str | Sequence[str] = MAIN, closure: Callable[[], StepResult] | None = None) -> bool:
        chosen = self._choose(of)
        if self._verdict.drops_update:
            return False
        if closure:
            return self._apply_with(closure, chosen)
        if not self._passes(self._measured(chosen)):
            return False
        for name, optimizer in chosen.items():
            if optimizer.needs_closure:
                raise UsageError(f"{type(optimizer.optimizer).__name__} needs update=closure.")
            self._clip(name, optimizer)
            self._step(name, optimizer)
        return True

    def _clip(self, name: str, optimizer: ScheduledOptimizer) -> None:
        norm, factor = self.norms[name], self._factor if self.is_plain else 1.0
        if optimizer.clip_norm is not None and norm > optimizer.clip_norm:
            factor *= optimizer.clip_norm / (norm + 1e-6)
        _multiply(self._grads[name], factor)

    def _step(self, name: str, optimizer: ScheduledOptimizer, *closure: Any) -> None:
        scheduled = optimizer.scale_rates(self._lr_scale)
        if self._judge:
            optimizer.optimizer.step(*closure)
        self.rates[name] = optimizer.rates()
        optimizer.restore_rates(scheduled)

    def schedule(self) -> None:
        for optimizer in self._all.values():
            optimizer.scheduler.step_finished()

    def parameters(self, of: str | Sequence[str] = MAIN) -> list[Tensor]:
        return [
            one
            for optimizer in self._choose(of).values()
            for one in optimizer.parameters
            if one.requires_grad
        ]

    # Judging

    def _passes(self, result: StepResult) -> bool:
        self.judged.append(result)
        self._overflowed |= result.overflow
        if self._judge and (verdict := self._judge(result)) is not ACCEPT:
            self._verdict = verdict
        return not (self._judge and (result.overflow or self._verdict.drops_update))

    @property
    def was_dropped(self) -> bool:
        """In whole or in part."""
        return self._overflowed or self._verdict.drops_update

    def _measured(self, chosen: _Chosen) -> StepResult:
        """The gradients as they are now, since the update may have changed them."""
        if self.is_plain:
            return self._latest[MAIN]
        if missing := chosen.keys() - self._latest.keys():
            raise UsageError(
                f"step.apply('{min(missing)}') needs step.gradients(of='{min(missing)}') before it."
            )
        _, norms = add_up((), (), self._gather(chosen), self._parallel, False)
        self.norms.update(zip(chosen, norms, strict=True))
        result, norm = self._latest[next(iter(chosen))], math.hypot(*norms)
        return result._replace(
            grad_norm=norm, optimizers=tuple(chosen), overflow=self._is_overflow(result.loss, norm)
        )

    def _is_overflow(self, loss: float, norm: float) -> bool:
        return not math.isfinite(norm) and math.isfinite(loss) and self.scaler.can_shrink()

    def undo_forward(self) -> None:
        """A dropped batch must leave nothing behind in running statistics or carried state."""
        with torch.no_grad():
            for buffer, before in zip(self.model.buffers(), self._buffers_before, strict=False):
                if buffer.shape == before.shape:
                    buffer.copy_(before)
        self.task.reset()

    # Closures

    def _apply_with(self, closure: Callable[[], StepResult], chosen: _Chosen) -> bool:
        """The judge sees the first evaluation, and a later one only if it is not finite: a search tries wild points."""
        (name, optimizer), *more = chosen.items()
        if more:
            raise UsageError("A closure serves one optimizer at a time.")
        if self.scaler.is_on:
            raise UsageError(
                "A closure cannot go with fp16, whose overflows it could not retry. Use bf16 or fp32."
            )
        if self._parallel.shards_gradients and isinstance(optimizer.optimizer, torch.optim.LBFGS):
            raise UsageError("L-BFGS needs all gradients in one vector, so it cannot go with parallel=fsdp.")
        norms: list[float] = []

        def evaluate() -> Tensor:
            with torch.enable_grad():
                objective = closure().objective
            result = self._measured(chosen)
            if not (norms and result.is_finite) and not self._passes(result):
                raise _Dropped
            norms.append(result.grad_norm)
            self._clip(name, optimizer)
            return torch.tensor(objective, dtype=torch.float64)

        weights, state = cloned(self.parameters(name)), cloned(optimizer.optimizer.state_dict())
        try:
            self._step(name, optimizer, evaluate)
        except _Dropped:
            optimizer.optimizer.load_state_dict(state)
            for weight, before in zip(self.parameters(name), weights, strict=True):
                weight.detach().copy_(before)
            return False
        if not norms:  # a rehearsal
            evaluate()
        self.norms[name] = norms[0]
        return True

    # Helpers

    def _choose(self, of: str | Sequence[str]) -> _Chosen:
        return self._all if of is self.optimizers else self._all.named(of)

    def _trainable_besides(self, chosen: _Chosen) -> list[Tensor]:
        if not self.parameters(list(chosen)):
            raise UsageError(
                f"Every parameter of the optimizer '{min(chosen)}' is frozen, so it has no gradients."
            )
        return self.parameters([name for name in self._all if name not in chosen])

    def _gather(self, chosen: _Chosen) -> list[list[Tensor]]:
        """This process's part of each optimizer's gradients."""
        for name, optimizer in chosen.items():
            grads = [grad for parameter in optimizer.parameters if (grad := parameter.grad) is not None]
            self._grads[name] = list(map(local_part, grads)) if self._parallel.shards_gradients else grads
        return [self._grads[name] for name in chosen]

    def _rewind_task_if_repeated(self, loss: Loss | None) -> None:
        """A second pass over the same batches must start from the same hidden state."""
        loss = None if loss == self.task.step else loss
        if loss in self._carried:
            self.task.load_state_dict(cloned(self._carried[loss]))
        else:
            self._carried[loss] = cloned(self.task.state_dict())


def _backward(objective: Tensor, weight: float, device: torch.device) -> None:
    if not objective.requires_grad:
        raise UsageError("The loss depends on no parameter that is being trained. Are they all frozen?")
    # What `objective.backward(weights)` calls, after checks that import sympy: half as slow as torch itself.
    weights = _filled(objective.shape, weight, objective.dtype, device)
    _engine_run_backward(
        (objective,), (weights,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@functools.lru_cache(maxsize=8)
def _filled(shape: torch.Size, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


def _multiply(grads: list[Tensor], factor: float) -> None:
    if factor != 1 and grads:
        torch._foreach_mul_(grads, factor)
