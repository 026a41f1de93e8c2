"""One step: zero, forward, backward, clip, step and schedule, over its batches and all processes."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from steadytrain.boundary.losses import notes_on
from steadytrain.boundary.media import take_media
from steadytrain.boundary.scalars import check_output, host_sum
from steadytrain.contracts import (
    MAIN,
    Batch,
    Loss,
    Media,
    Output,
    State,
    StepResult,
    Update,
)
from steadytrain.engine.config import TrainerConfig
from steadytrain.engine.frozen import FrozenTensors
from steadytrain.engine.metrics import WholeMetrics
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.engine.running_state import RunningState
from steadytrain.engine.sums import OBJECTIVE, add_up
from steadytrain.errors import UsageError
from steadytrain.hardware.cudnn import recurrent_layers, reseed_dropout
from steadytrain.hardware.determinism import make_attention_deterministic
from steadytrain.hardware.devices import LossScaler
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.torch_private import backward, mul_each_
from steadytrain.recorder.verdicts import ACCEPT, Verdict
from steadytrain.state.modes import allowing_one_sample
from steadytrain.state.packing import copied
from steadytrain.tensors import cloned, local_part, to_device

Judge = Callable[[StepResult], Verdict]
_Chosen = Mapping[str, ScheduledOptimizer]

# Processes must divide by the same number before they know the total. A typical one keeps fp16 in range.
_NOMINAL_COUNT = 256
_NO_CONTEXT = nullcontext()


@dataclass(slots=True)
class Turn:
    """One optimizer's latest gradients in a step, and what became of them."""

    result: StepResult
    grads: list[Tensor]  # this process's part
    norm: float  # before clipping
    factor: float  # what the gradients must still be multiplied by, to be those of the mean loss
    rates: dict[str, float] | None = None  # once they are applied


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""


class Step:
    """Carries out what an `Update` asks, as `contracts.Step`. Gradients reach the weights only if the judge agrees."""

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        update: Update | None,
        config: TrainerConfig,
        frozen: FrozenTensors,
        judge_sees_gradients: bool = False,
    ) -> None:
        update, precision, find_anomalies = (
            _checked_update(update),
            config.precision,
            config.debug == "anomaly",
        )
        self.task, self.model, self.update = parallel.task, parallel.model, update
        self.optimizers = optimizers.names
        # A scaler's ordinary overflows would pass for anomalies.
        self.scaler = LossScaler(precision == "fp16" and not find_anomalies)
        # If neither the update nor the judge looks at the gradients, that saves two passes over them.
        self.is_plain, self._judge_sees_gradients = type(update) is Update, judge_sees_gradients
        self._parallel, self._all, self._find_anomalies = parallel, optimizers, find_anomalies
        self._autocast, self._on_host = parallel.autocast(precision), parallel.on_host
        self._recurrent = [] if parallel.on_host else recurrent_layers(self.model)
        self.running_state = RunningState(self.model, parallel.moved_by_forward, frozen)
        self._checked_names: set[str] = set()
        self.whole_metrics = WholeMetrics(parallel)
        self.rehearsed_losses: dict[Loss | None, None] = {}  # in order; None is the task's step
        self._is_rehearsal = self._is_repeat = self._has_attention = False
        self.media: dict[str, Media] = {}  # among the step's metrics, from the first batch that had them
        if not self.is_plain:
            parallel.allow_any_update()

    def run(self, number: int, batches: Sequence[Batch], judge: Judge, lr_cut: float = 1.0) -> Verdict:
        self._begin(number, batches, judge, lr_cut)
        self._call_update()
        if self.scaler.is_on:
            self.scaler.update(self._overflowed)
        if self._verdict.drops_update:
            self.undo_forward()
        self.schedule()
        return self._verdict

    # What an update calls

    def gradients(self, loss: Loss | None = None, of: str | Sequence[str] = MAIN) -> StepResult:
        chosen = self._all.named(of)
        for optimizer in chosen.values():
            for parameter in optimizer.parameters:
                parameter.grad = None
        loss = None if loss == self.task.step else loss
        if self._is_rehearsal:
            self.rehearsed_losses[loss] = None
        if self.is_plain:
            outputs, unit = self._forward_and_backward(loss)
        else:
            self._is_repeat = loss in self._carried
            self._rewind_task_if_repeated(loss)
            with self._training_only(chosen):
                outputs, unit = self._forward_and_backward(loss)

        grads = self._grads_of(chosen)
        sums, norms = add_up(self.batches, outputs, grads, self._parallel, with_objective=not self.is_plain)
        count = sums["count"] or 1.0
        if not count > 0:
            raise UsageError(f"Output.count must be 0 or more, not {count}.")
        if sums["count"] and not any(grads):
            raise UsageError("No parameter got a gradient: the loss does not depend on the model.")
        divisor = 1.0 if notes_on(outputs[-1]).is_undivided else count
        # The gradients hold sum / unit, scaled, and averaged over the processes. This makes them sum / divisor.
        factor = unit * self._parallel.processes.count / (divisor * self.scaler.scale)
        mean, norm, names = sums["loss"] / count, math.hypot(*norms) * factor, tuple(chosen)
        objective = sums.pop(OBJECTIVE, sums["loss"]) / divisor
        result = StepResult(
            mean, objective, norm, sums, outputs, names, self.scaler.is_on and self._is_overflow(mean, norm)
        )
        if sums["count"] or self._is_rehearsal:
            self.results.setdefault(names[0], result)
        for at, name in enumerate(names):
            earlier = self.turns.get(name)
            self.turns[name] = turn = Turn(
                result, grads[at], norms[at] * factor, factor, earlier.rates if earlier else None
            )
            if not self.is_plain or self._judge_sees_gradients:
                _divide_and_clip(turn, None)
        return result

    def _forward_and_backward(self, loss: Loss | None) -> tuple[list[Output], float]:
        """Also returns the unit: the count by which the gradients are divided so far."""
        forward, outputs = self._parallel.forward(), []
        unit = _NOMINAL_COUNT if self._parallel.processes.count > 1 else 0.0
        for batch in self.batches[:-1]:
            with self._parallel.accumulating(), self._allowing_if_alone(batch):
                output, unit = self._one_batch(forward, loss, batch, unit)
            outputs.append(output)
        with self._allowing_if_alone(self.batches[-1]):
            output, unit = self._one_batch(forward, loss, self.batches[-1], unit)
        if self._parallel.reduces_by_hand:
            self._parallel.reduce_gradients()
        return [*outputs, output], unit

    def _allowing_if_alone(self, batch: Batch) -> Any:
        """Batch norm would refuse a sample that the end of the data has left by itself."""
        is_alone = (batch.last or batch.short) and len(batch.samples) == 1
        return allowing_one_sample(self.model) if is_alone else _NO_CONTEXT

    def _one_batch(self, forward: Any, loss: Loss | None, batch: Batch, unit: float) -> tuple[Output, float]:
        if batch.fresh:
            self.task.reset()
        data = batch.data if self._on_host else to_device(batch.data, self._parallel.device)
        with self._autocast, self._feeding_metrics(batch) if self.whole_metrics.objects else _NO_CONTEXT:
            objective, output = forward(data, len(batch.samples), loss)
        if self._is_rehearsal:
            self._parallel.adapt_to(objective)
        if self._is_rehearsal or not output.metrics.keys() <= self._checked_names:
            self.media = take_media(output) | self.media
            self.whole_metrics.take(output, may_be_new=self._is_rehearsal)
            check_output(output, len(batch.samples))
            self._checked_names.update(output.metrics)
        if self.is_plain:  # nothing reads them, and they would outlive the batch
            output.arrays = {}
        count: Any = output.count
        if type(count) is not int:  # the host does not wait for one that is on the device
            count = host_sum(count) if getattr(count, "is_cpu", True) else _NOMINAL_COUNT
        if count and not batch.filler:
            unit = unit or (1 if notes_on(output).is_undivided else max(1, count))
            self._backward(objective, self.scaler.scale / unit)
        elif self._parallel.processes.count > 1:  # the others wait for this one's backward pass
            with _zeroing_gradients(self.parameters(self.optimizers)):
                self._backward(objective, 0.0)
        return output, unit

    @contextmanager
    def _feeding_metrics(self, batch: Batch) -> Iterator[None]:
        """A metric of the whole epoch must see each sample once, and those of the other processes too."""
        metrics = self.whole_metrics
        if self._is_repeat or batch.filler:
            with metrics.preserved():
                yield
            updates = []
        else:
            with metrics.holding_back() as updates:
                yield
        metrics.apply(self._parallel.processes.gather(updates))

    def apply(self, of: str | Sequence[str] = MAIN, closure: Callable[[], StepResult] | None = None) -> bool:
        chosen = self._all.named(of)
        if self._verdict.drops_update:
            return False
        if closure:
            return self._apply_with(closure, chosen)
        if not self._passes(self.turns[MAIN].result if self.is_plain else self._measure_again(chosen)):
            return False
        if self._judge_sees_gradients:
            self._measure_again(chosen)
        for name, optimizer in chosen.items():
            if optimizer.needs_closure:
                raise UsageError(f"{type(optimizer.optimizer).__name__} needs update=closure.")
            _divide_and_clip(self.turns[name], optimizer.clip_norm)
            self.turns[name].rates = self._step(optimizer)
        return True

    def _step(self, optimizer: ScheduledOptimizer, *closure: Any) -> dict[str, float]:
        """Returns the rates that it used."""
        scheduled = optimizer.scale_rates(self._lr_scale)
        if not self._is_rehearsal:
            optimizer.step(*closure)
        rates = optimizer.rates()
        if scheduled:
            optimizer.restore_rates(scheduled)
        return rates

    def schedule(self) -> None:
        for optimizer in self._all.values():
            optimizer.scheduler.step_finished()

    def parameters(self, of: str | Sequence[str] = MAIN) -> list[Tensor]:
        return [
            one
            for optimizer in self._all.named(of).values()
            for one in optimizer.parameters
            if one.requires_grad
        ]

    # Around the update

    def _begin(self, number: int, batches: Sequence[Batch], judge: Judge, lr_cut: float) -> None:
        self.number, self.batches, self._judge = number, batches, judge
        self.batch_scale = (
            batches[0].lr_scale if len(batches) == 1 else fmean(one.lr_scale for one in batches)
        )
        self._lr_scale, self._verdict, self._overflowed = self.batch_scale * lr_cut, ACCEPT, False
        self.turns: dict[str, Turn] = {}
        self.results: dict[str, StepResult] = {}  # each optimizer's first, whose loss is the one reported
        self.judged: list[StepResult] = []  # in order; a replay stops at one of them
        self.media = {}
        self._carried: dict[Loss | None, State] = {}  # the task's state before each loss first ran
        self._running_state_before = self.running_state.copy()
        if self._recurrent:
            reseed_dropout(self._recurrent, self._parallel.device)

    def _call_update(self) -> None:
        if self._find_anomalies:
            with torch.autograd.set_detect_anomaly(True):
                self.scalars = self.update(self)
        else:
            self.scalars = self.update(self)
        if not self.turns:
            raise UsageError(
                f"{type(self.update).__name__} did not call step.gradients in step {self.number}."
            )
        if self.results and not self.judged:  # it has applied nothing, but its loss may still be a spike
            self._passes(next(iter(self.results.values())))

    def rehearse(self, batches: Sequence[Batch]) -> None:
        """Runs the update as for a first step, but moves no optimizer. The caller undoes the rest."""
        self._begin(1, batches, lambda result: ACCEPT, 1.0)
        self._is_rehearsal = True
        self._call_update()
        self._is_rehearsal = False

    def _passes(self, result: StepResult) -> bool:
        if not result.sums["count"]:  # a batch without labels: nothing to judge, and nothing to apply
            return self._is_rehearsal
        self.judged.append(result)
        self._overflowed |= result.overflow
        if (verdict := self._judge(result)) is not ACCEPT:
            self._verdict = verdict
        return self._is_rehearsal or not (result.overflow or self._verdict.drops_update)

    def _is_overflow(self, loss: float, norm: float) -> bool:
        return not math.isfinite(norm) and math.isfinite(loss) and self.scaler.can_shrink()

    @property
    def was_dropped(self) -> bool:
        """In whole or in part."""
        return self._overflowed or self._verdict.drops_update

    def undo_forward(self) -> None:
        """A dropped batch must leave nothing behind in running statistics or carried state."""
        self.running_state.put_back(self._running_state_before)
        self.task.reset()

    def _backward(self, objective: Tensor, weight: float) -> None:
        if not getattr(objective, "requires_grad", False):
            raise UsageError(
                "A loss depends on no parameter that it is to train. Are they frozen, or is something detached?"
            )
        if not self._on_host and (self._is_rehearsal or self._has_attention):
            self._has_attention |= make_attention_deterministic(objective)
        backward(objective, _filled(objective.shape, weight, objective.dtype, self._parallel.device))

    def _grads_of(self, chosen: _Chosen) -> list[list[Tensor]]:
        """This process's part of each one's."""
        found = []
        for optimizer in chosen.values():
            grads = [grad for one in optimizer.parameters if (grad := one.grad) is not None]
            found.append(list(map(local_part, grads)) if self._parallel.shards_gradients else grads)
        return found

    # For updates other than the plain one

    @contextmanager
    def _training_only(self, chosen: _Chosen) -> Iterator[None]:
        if not self.parameters(list(chosen)):
            raise UsageError(
                f"Every parameter of the optimizer '{min(chosen)}' is frozen, so it has no gradients."
            )
        others = self.parameters([name for name in self._all if name not in chosen])
        for parameter in others:
            parameter.requires_grad = False
        yield
        for parameter in others:
            parameter.requires_grad = True

    def _rewind_task_if_repeated(self, loss: Loss | None) -> None:
        """A second pass over the same batches must start from the same hidden state."""
        if isinstance(loss, str):
            raise UsageError(
                f"step.gradients takes a loss first. For an optimizer, write step.gradients(of='{loss}')."
            )
        if loss in self._carried:
            self.task.load_state_dict(copied(self._carried[loss]))
        else:
            self._carried[loss] = copied(self.task.state_dict(), "task.state_dict()")

    def _measure_again(self, chosen: _Chosen) -> StepResult:
        """The update, or a policy, may have changed the gradients."""
        if missing := chosen.keys() - self.turns.keys():
            raise UsageError(
                f"step.apply('{min(missing)}') needs step.gradients(of='{min(missing)}') before it."
            )
        grads, names = self._grads_of(chosen), tuple(chosen)
        _, norms = add_up((), (), grads, self._parallel, with_objective=False)
        for name, own_grads, own_norm in zip(names, grads, norms, strict=True):
            self.turns[name].grads, self.turns[name].norm = own_grads, own_norm
        result, norm = self.turns[names[0]].result, math.hypot(*norms)
        return result._replace(
            grad_norm=norm, optimizers=names, overflow=self._is_overflow(result.loss, norm)
        )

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
            result = self._measure_again(chosen)
            if not (norms and result.is_finite) and not self._passes(result):
                raise _Dropped
            norms.append((self._measure_again(chosen) if self._judge_sees_gradients else result).grad_norm)
            _divide_and_clip(self.turns[name], optimizer.clip_norm)
            return torch.tensor(objective, dtype=torch.float64)

        weights, state = cloned(self.parameters(name)), cloned(optimizer.optimizer.state_dict())
        try:
            rates = self._step(optimizer, evaluate)
        except _Dropped:
            optimizer.load_optimizer_state(state)
            for weight, before in zip(self.parameters(name), weights, strict=True):
                weight.detach().copy_(before)
            return False
        if not norms:  # in a rehearsal
            evaluate()
        self.turns[name].norm, self.turns[name].rates = norms[0], rates
        return True


@contextmanager
def _zeroing_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """A mean over nothing gives gradients of NaN, even with a weight of 0."""
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield


def _divide_and_clip(turn: Turn, clip_norm: float | None) -> None:
    """In one pass over the gradients."""
    factor, turn.factor = turn.factor, 1.0
    if clip_norm is not None and turn.norm > clip_norm:
        factor *= clip_norm / (turn.norm + 1e-6)
    if factor != 1 and turn.grads:
        mul_each_(turn.grads, factor)


@functools.lru_cache(maxsize=8)
def _filled(shape: torch.Size, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


def _checked_update(update: Any) -> Update:
    if update is None or type(update) is Update:
        return Update()
    if not isinstance(update, Update):
        raise UsageError("update._target_ must be a subclass of steadytrain.contracts.Update.")
    kind = type(update)
    if kind.__call__ is Update.__call__:
        raise UsageError(
            f"{kind.__name__} must define __call__(self, step), or it would be the plain update."
        )
    if (kind.state_dict is Update.state_dict) != (kind.load_state_dict is Update.load_state_dict):
        raise UsageError(
            f"{kind.__name__} must define both state_dict and load_state_dict, or it cannot resume."
        )
    return update
