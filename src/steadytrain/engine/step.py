"""One training step: forward, backward, clip, update and schedule, over the step's batches and all processes.

A step optimises the sum of the losses of all its batches, in all processes, divided by their total count of tokens or
samples. Averaging each batch's own mean would give more weight to the items of a small batch, so the result would
depend on accumulation and on the number of processes. The total count is known only after the last backward pass, so
the division is made on the gradients:

1. `Step._one_batch` backpropagates each batch's sum / `unit`, a provisional count that keeps fp16 in range.
2. `Step.gradients` adds up the true count, and works out the `factor` that turns sum / unit into sum / count.
3. `divide_and_clip` multiplies the gradients by that factor, before an update, policy or optimizer reads them.

There is one exception. A task may return a bare scalar that is a sum, as from `reduction="sum"`. The check at start-up
(probe.py) notices that, and the sum is then left undivided, as a plain PyTorch loop would leave it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from steadytrain.engine.gradients import Turn, are_multiples, divide_and_clip, zeroing_gradients
from steadytrain.engine.metrics import WholeMetrics
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.engine.running_state import RunningState
from steadytrain.engine.sums import OBJECTIVE, add_up
from steadytrain.errors import UsageError
from steadytrain.hardware.cudnn import recurrent_layers, reseed_dropout
from steadytrain.hardware.determinism import make_attention_deterministic
from steadytrain.hardware.devices import LossScaler
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.torch_private import backward
from steadytrain.recorder.verdicts import ACCEPT, Verdict
from steadytrain.state.modes import allowing_one_sample
from steadytrain.state.packing import copied
from steadytrain.tensors import cloned, local_part, to_device

Judge = Callable[[StepResult], Verdict]
_Chosen = Mapping[str, ScheduledOptimizer]

# The `unit` where a batch's own count cannot serve: several processes must all divide by the same number, and the
# host must not wait for a count that is on the device. A typical count keeps fp16 in range.
_NOMINAL_COUNT = 256
_NO_CONTEXT = nullcontext()


class _Dropped(BaseException):
    """Raised inside a closure to leave the optimizer's `step` when the update is dropped."""


class Step:
    """Carries out what an `Update` asks, as `contracts.Step`. One object serves every step of a run.

    Gradients reach the weights only if the judge agrees. That is the trainer's callback, which asks the policies and
    the recorder. Every process must make the same calls in the same order, since they all communicate inside them.
    """

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        update: Update | None,
        config: TrainerConfig,
        frozen: FrozenTensors,
        judge_sees_gradients: bool = False,
        around_forward: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        update = _checked_update(update)
        precision, find_anomalies = config.precision, config.debug == "anomaly"
        self.task, self.model, self.update = parallel.task, parallel.model, update
        self.optimizers = optimizers.names
        # A scaler's ordinary overflows would pass for anomalies.
        self.scaler = LossScaler(precision == "fp16" and not find_anomalies)
        # The plain update, which is the base class, never reads `.grad`. Unless a policy changes it, the gradients can
        # then be divided and clipped in one multiplication, and their norm need not be measured again.
        self.is_plain, self._judge_sees_gradients = type(update) is Update, judge_sees_gradients
        self._parallel, self._all, self._find_anomalies = parallel, optimizers, find_anomalies
        self._autocast, self._on_host = parallel.autocast(precision), parallel.on_host
        self._around_forward = around_forward
        self._recurrent = [] if parallel.on_host else recurrent_layers(self.model)
        self.running_state = RunningState(self.model, parallel.moved_by_forward, frozen)
        self._checked_names: set[str] = set()
        self.whole_metrics = WholeMetrics(parallel)
        # An ordered set of the loss functions that the update has used, for the probe to check. None is `task.step`.
        self.rehearsed_losses: dict[Loss | None, None] = {}
        self._is_rehearsal = self._is_repeat = self._has_attention = False
        self.media: dict[str, Media] = {}  # among the step's metrics, from the first batch that had them
        if not self.is_plain:
            parallel.allow_any_update()

    def run(self, number: int, batches: Sequence[Batch], judge: Judge, lr_cut: float = 1.0) -> Verdict:
        """Takes a step on these batches, and returns the judge's verdict. `lr_cut` multiplies the learning rates."""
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
        """Runs forward and backward over the step's batches for these optimizers, and returns the global result.

        Afterwards `.grad` is that of the mean loss, except under the plain update, for which `apply` divides it.
        """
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
        # The exception that the module's docstring names: a bare sum is not divided.
        divisor = 1.0 if notes_on(outputs[-1]).is_undivided else count
        # Here the loss is divided. The gradients are those of sum / unit, times the fp16 scale, and averaged over
        # the processes. This factor undoes all three, and makes them those of sum / divisor.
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
            if not self.is_plain:
                divide_and_clip(turn, None)
        return result

    def _forward_and_backward(self, loss: Loss | None) -> tuple[list[Output], float]:
        """Accumulates the gradients of all batches. Returns their outputs, and the unit that they were divided by."""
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
        """Returns a context in which batch norm accepts a sample that the end of the data has left by itself."""
        is_alone = (batch.last or batch.short) and len(batch.samples) == 1
        return allowing_one_sample(self.model) if is_alone else _NO_CONTEXT

    def _one_batch(self, forward: Any, loss: Loss | None, batch: Batch, unit: float) -> tuple[Output, float]:
        """Backpropagates a batch's sum divided by `unit`. While that is 0, this batch's count becomes the unit."""
        if batch.fresh:
            self.task.reset()
        data = batch.data if self._on_host else to_device(batch.data, self._parallel.device)
        # Policies see each sample once for each loss, and not in the rehearsal.
        watching = None if self._is_rehearsal or self._is_repeat or batch.filler else self._around_forward
        with (
            self._autocast,
            self._feeding_metrics(batch) if self.whole_metrics.objects else _NO_CONTEXT,
            watching() if watching else _NO_CONTEXT,
        ):
            objective, output = forward(data, len(batch.samples), loss)
        if self._is_rehearsal:
            self._parallel.adapt_to(objective)
        if self._is_rehearsal or not output.metrics.keys() <= self._checked_names:
            self.media = take_media(output) | self.media
            self.whole_metrics.take(output, may_be_new=self._is_rehearsal)
            check_output(output, len(batch.samples))
            self._checked_names.update(output.metrics)
        if self.is_plain:  # nothing reads the arrays, and they would outlive the batch
            output.arrays = {}
        count: Any = output.count
        if type(count) is not int:  # the host does not wait for a count that is on the device
            count = host_sum(count) if getattr(count, "is_cpu", True) else _NOMINAL_COUNT
        if count and not batch.filler:
            unit = unit or (1 if notes_on(output).is_undivided else max(1, count))
            self._backward(objective, self.scaler.scale / unit)
        elif self._parallel.processes.count > 1:  # the other processes wait for this one's backward pass
            with zeroing_gradients(self.parameters(self.optimizers)):
                self._backward(objective, 0.0)
        return output, unit

    @contextmanager
    def _feeding_metrics(self, batch: Batch) -> Iterator[None]:
        """Makes each whole-epoch metric see every sample exactly once, those of the other processes included."""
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
        """Asks the judge, and then clips and steps these optimizers. Returns False if the update was dropped."""
        chosen = self._all.named(of)
        if self._verdict.drops_update:
            return False
        if closure:
            return self._apply_with(closure, chosen)
        undivided = self._divide_for_judge() if self._judge_sees_gradients else None
        if not self._passes(self.turns[MAIN].result if self.is_plain else self._measure_again(chosen)):
            return False
        if self._judge_sees_gradients and not (undivided and self._put_back_if_unchanged(*undivided)):
            self._measure_again(chosen)
        for name, optimizer in chosen.items():
            if optimizer.needs_closure:
                raise UsageError(f"{type(optimizer.optimizer).__name__} needs update=closure.")
            divide_and_clip(self.turns[name], optimizer.clip_norm)
            self.turns[name].rates = self._step(optimizer)
        return True

    def _divide_for_judge(self) -> tuple[list[Tensor], float] | None:
        """Makes `.grad` that of the mean loss. If that takes a factor, returns copies from before, and the factor."""
        if not self.is_plain or (factor := self.turns[MAIN].factor) == 1:
            return None
        copies = [grad.clone() for turn in self.turns.values() for grad in turn.grads]
        for turn in self.turns.values():
            divide_and_clip(turn, None)
        return copies, factor

    def _put_back_if_unchanged(self, copies: list[Tensor], factor: float) -> bool:
        """Undoes `_divide_for_judge` unless a policy has changed a gradient in any process. Returns whether it did.

        Dividing and then clipping rounds twice, so a policy that only reads would otherwise change the run's bits.
        """
        by_optimizer = self._grads_of(self._all)
        grads = [grad for own in by_optimizer for grad in own]
        if self._parallel.processes.any(not are_multiples(grads, copies, factor)):
            return False
        for grad, copy in zip(grads, copies, strict=True):
            grad.copy_(copy)
        for name, own in zip(self._all, by_optimizer, strict=True):
            self.turns[name].grads, self.turns[name].factor = own, factor
        return True

    def _step(self, optimizer: ScheduledOptimizer, *closure: Any) -> dict[str, float]:
        """Steps an optimizer at this step's scale of the learning rate, and returns the rates that it used."""
        scheduled = optimizer.scale_rates(self._lr_scale)
        if not self._is_rehearsal:
            optimizer.step(*closure)
        rates = optimizer.rates()
        if scheduled:
            optimizer.restore_rates(scheduled)
        return rates

    def schedule(self) -> None:
        """Moves every scheduler on by one step. The trainer also calls this for a step that it skips."""
        for optimizer in self._all.values():
            optimizer.scheduler.step_finished()

    def parameters(self, of: str | Sequence[str] = MAIN) -> list[Tensor]:
        """Returns the parameters of these optimizers that are not frozen."""
        return [
            parameter
            for optimizer in self._all.named(of).values()
            for parameter in optimizer.parameters
            if parameter.requires_grad
        ]

    # Around the update

    def _begin(self, number: int, batches: Sequence[Batch], judge: Judge, lr_cut: float) -> None:
        self.number, self.batches, self._judge = number, batches, judge
        self.batch_scale = (
            batches[0].lr_scale if len(batches) == 1 else fmean(batch.lr_scale for batch in batches)
        )
        self._lr_scale, self._verdict, self._overflowed = self.batch_scale * lr_cut, ACCEPT, False
        self.turns: dict[str, Turn] = {}
        self.results: dict[str, StepResult] = {}  # each optimizer's first result, which is the one reported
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
        if self.results and not self.judged:  # nothing was applied, but the loss may still be a spike
            self._passes(next(iter(self.results.values())))

    def rehearse(self, batches: Sequence[Batch]) -> None:
        """Runs the update as for a first step, but moves no optimizer. The caller undoes the rest."""
        self._begin(1, batches, lambda result: ACCEPT, 1.0)
        self._is_rehearsal = True
        self._call_update()
        self._is_rehearsal = False

    def _passes(self, result: StepResult) -> bool:
        """Shows a result to the judge, and returns whether its gradients may be applied."""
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
        """Whether any of the step's updates was dropped, by a verdict or by an fp16 overflow."""
        return self._overflowed or self._verdict.drops_update

    def undo_forward(self) -> None:
        """Restores the running statistics and resets the task, so that a dropped step leaves nothing behind."""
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
        """Returns this process's part of the gradients, as a list for each optimizer."""
        found = []
        for optimizer in chosen.values():
            grads = [grad for weight in optimizer.parameters if (grad := weight.grad) is not None]
            found.append(list(map(local_part, grads)) if self._parallel.shards_gradients else grads)
        return found

    # For updates other than the plain one

    @contextmanager
    def _training_only(self, chosen: _Chosen) -> Iterator[None]:
        """Freezes the other optimizers' parameters meanwhile, so that their gradients stay as they are."""
        if not self.parameters(list(chosen)):
            raise UsageError(
                f"Every parameter of the optimizer '{min(chosen)}' is frozen, so it has no gradients."
            )
        others = self.parameters([name for name in self._all if name not in chosen])
        for parameter in others:
            parameter.requires_grad = False
        try:
            yield
        finally:  # An update may catch the error and go on.
            for parameter in others:
                parameter.requires_grad = True

    def _rewind_task_if_repeated(self, loss: Loss | None) -> None:
        """Makes a second pass of a loss over the same batches start from the same hidden state as the first."""
        if isinstance(loss, str):
            raise UsageError(
                f"step.gradients takes a loss first. For an optimizer, write step.gradients(of='{loss}')."
            )
        if loss in self._carried:
            self.task.load_state_dict(copied(self._carried[loss]))
        else:
            self._carried[loss] = copied(self.task.state_dict(), "task.state_dict()")

    def _measure_again(self, chosen: _Chosen) -> StepResult:
        """Returns the result with a fresh gradient norm, since the update or a policy may have changed `.grad`."""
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
        """Steps an optimizer that evaluates the loss itself, such as L-BFGS, and undoes a dropped update.

        The judge sees the first evaluation, and later ones only if not finite, since a search tries wild points.
        """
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
            is_judged = not norms or not result.is_finite
            if is_judged and not self._passes(result):
                raise _Dropped
            norms.append((self._measure_again(chosen) if self._judge_sees_gradients else result).grad_norm)
            divide_and_clip(self.turns[name], optimizer.clip_norm)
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
