"""Takes a training step, and records a summary of all that passes through it."""

import inspect
import math
import os
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.boundary.media import apart
from steadytrain.contracts import Batch, StepResult, Values
from steadytrain.engine import Trainer
from steadytrain.files.io import is_installed
from steadytrain.hardware.devices import autocast_dtype
from steadytrain.hardware.torch_private import is_in_backward
from steadytrain.loggers.metrics import MEASURED
from steadytrain.reproduce.locate.float64 import noting_16_bits
from steadytrain.reproduce.locate.summaries import (
    GIVEN_ROUNDING,
    NOTHING,
    Summary,
    distance,
    project,
    summarise,
    summarise_all,
    values_in,
)
from steadytrain.tensors import is_dense, map_tensors, tensors_in

_CALLS_PER_MODULE = 3  # on average, in a validation
MODEL = "model"  # the name of the outermost module
# The language and translation tasks call these in place of `forward`.
_ENTRIES = ("features", "encode", "decode")
_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__")


@dataclass
class Call:
    """One call of a module."""

    name: str
    kind: str  # its class
    source: str  # as in net.py:21
    # Entering and leaving a module are events, numbered from 0. Each has the random generators' state at that time.
    entered: int
    left: int
    random: list[int]
    inputs: list[Summary]
    outputs: list[Summary] = field(default_factory=list)
    input_gradients: list[Summary] = field(default_factory=list)  # only what flows back through this call
    output_gradients: list[Summary] = field(default_factory=list)


@dataclass
class Pass:
    """A forward and a backward pass, and what then became of the weights. Most steps have one."""

    calls: list[Call] = field(default_factory=list)  # in the order in which they returned
    loss: float = 0.0
    objective: float = 0.0  # the loss with its penalties
    sample_losses: list[Summary] = field(default_factory=list)
    # By parameter, of those that got a gradient or moved
    weights: dict[str, Summary] = field(default_factory=dict)
    gradients: dict[str, Summary] = field(default_factory=dict)
    updates: dict[str, Summary] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)  # by optimizer, and by entry of `param_groups`
    random: int = 0  # after the backward pass


@dataclass
class Trace:
    """What one process saw of a step. Modules' calls and the batch's rows are recorded only on request."""

    step: int
    samples: list[int] = field(default_factory=list)
    batch: list[Summary] = field(default_factory=list)
    rows: list[list[float]] = field(default_factory=list)  # for each sample, a number for each field
    passes: list[Pass] = field(default_factory=list)
    buffers: dict[str, Summary] = field(default_factory=dict)  # after the step
    logged: dict[str, float] = field(default_factory=dict)
    validation: list[Call] = field(default_factory=list)  # of its first batch
    random: int = 0  # after the step
    was_lent: bool = False  # It trained on the other side's batch, in place of the one that is recorded.
    is_last: bool = False
    # Only in float64: the stages that ask for 16 bits, each with the first module and line that do
    in_16_bits: dict[str, tuple[str | None, str]] = field(default_factory=dict)


def random_state(device: torch.device) -> int:
    """Returns a checksum of the global random generators."""
    _, keys, position, *_ = np.random.get_state()
    states: list[Any] = [torch.get_rng_state().numpy(), keys]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy())
    return hash((random.getstate()[1], int(position), *map(zlib.crc32, states))) % 2**32


def weights_of(model: nn.Module) -> dict[str, Summary]:
    """Returns a summary of each parameter."""
    return {name: summarise(weight) for name, weight in model.named_parameters()}


def epsilon_of(trainer: Trainer) -> float:
    """Returns the relative rounding of the coarsest type that the run computes in."""
    device = trainer.parallel.device
    types = {weight.dtype for weight in trainer.model.parameters() if weight.is_floating_point()}
    # TF32, which a GPU may use for float32, rounds as float16 does.
    types |= {
        autocast_dtype(trainer.config.precision, device)
        or (torch.float16 if device.type == "cuda" else torch.float32)
    }
    return max(torch.finfo(kind).eps for kind in types)


class Tracer:
    """Wraps a trainer's methods while it takes a step. Every process must call each method."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._trace = trainer, Trace(0)
        self._before: dict[str, Tensor] = {}  # the trainable weights, as the latest pass found them
        self.batches: list[Tensor] = []  # the latest step's tensors
        trainer.parallel.use_compiler(False)  # Compiled code would hide the modules.
        trainer.metrics_log.listen(self._note_logged)

    def next_step(
        self, in_detail: bool, lent: list[Tensor] | None = None, validation_too: bool = False
    ) -> Trace:
        """Takes a step and any validation after it.

        `in_detail` records the modules' calls in both, and `validation_too` only in the validation. The step trains on
        the `lent` tensors if its own batches differ from them only in rounding.
        """
        trainer, self._trace = self._trainer, Trace(self._trainer.progress.step + 1)
        with ExitStack() as wrapped:
            for owner, name, wrapper in (
                (trainer, "begin_step", partial(self._begin_step, lent)),
                (trainer.step, "gradients", self._gradients),
                (trainer.step, "run", self._run),
                (trainer.evaluator, "run", self._evaluate),
            ):
                wrapped.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))
            self._in_detail, self._validates_in_detail = in_detail, in_detail or validation_too
            outcome = trainer.run_through_pauses(self._trace.step)
            self._trace.is_last = bool(outcome) or trainer.at_limit()
            if not outcome and trainer.at_limit() and trainer.progress.phase == "train":
                trainer.validator.cut_epoch_short()
        self._trace.random = random_state(trainer.parallel.device)
        return self._trace

    def validate(self, batches: Iterator[Batch]) -> None:
        """Scores some validation batches, and adds that to the latest step's trace."""
        evaluator, self._validates_in_detail = self._trainer.evaluator, True
        evaluation = self._evaluate(evaluator.run, "valid", batches)
        self._trace.logged = (evaluation.metrics if evaluation else {}) | self._trace.logged

    def _note_logged(self, axis: str, step: int, epoch: int, values: Values) -> None:
        scalars = apart(values)[0].items()
        self._trace.logged |= {
            tag: value for tag, value in scalars if not tag.startswith((*MEASURED, "best/"))
        }

    def _begin_step(self, lent: list[Tensor] | None, begin: Callable[[], list[Batch]]) -> list[Batch]:
        batches, trace = begin(), self._trace
        data, trace.passes = [batch.data for batch in batches], []
        trace.samples = [int(sample) for batch in batches for sample in batch.samples]
        trace.batch, self.batches = summarise_all(data), [tensor.clone() for tensor in tensors_in(data)]
        if self._in_detail:
            trace.rows = [row for batch in batches for row in _rows_of(batch)]
        if lent and len(lent) == len(self.batches) and all(map(_differ_in_rounding, lent, self.batches)):
            others, trace.was_lent = iter(lent), True
            return [replace(batch, data=map_tensors(lambda _: next(others), batch.data)) for batch in batches]
        return batches

    def _noting_16_bits(self, stage: str) -> AbstractContextManager[None]:
        def note() -> None:
            if stage not in self._trace.in_16_bits:
                frame = _own_frame()
                owner, modules = frame and frame.f_locals.get("self"), self._trainer.model.named_modules()
                where = next((name or MODEL for name, module in modules if module is owner), None)
                self._trace.in_16_bits[stage] = where, _line_of(frame)

        return noting_16_bits(note)

    def _run(self, run: Callable[..., Any], *arguments: Any) -> Any:
        with self._noting_16_bits("update"):
            verdict = run(*arguments)
        self._note_update()
        buffers = self._trainer.model.state_dict(keep_vars=True).items()
        self._trace.buffers = {
            name: summarise(buffer)
            for name, buffer in buffers
            if is_dense(buffer) and not isinstance(buffer, nn.Parameter)
        }
        return verdict

    def _gradients(
        self, gradients: Callable[..., StepResult], *arguments: Any, **keywords: Any
    ) -> StepResult:
        trainer, step = self._trainer, self._trainer.step
        self._note_update()
        self._trace.passes.append(traced := Pass())
        named = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        self._before = {name: weight.detach().clone() for name, weight in named.items()}
        with (
            self._noting_16_bits("forward"),
            _recording_calls(trainer, traced.calls) if self._in_detail else nullcontext(),
        ):
            result = gradients(*arguments, **keywords)
        own, factor = set(step.parameters(result.optimizers)), step.turns[result.optimizers[0]].factor
        traced.gradients = {
            name: summarise(values_in(weight.grad) * factor)
            for name, weight in named.items()
            if weight in own and weight.grad is not None
        }
        objectives = (
            output.loss if output.objective is None else output.objective for output in result.outputs
        )
        traced.loss = result.loss
        traced.objective = sum(float(values_in(part).sum()) for part in objectives) / (
            result.sums["count"] or 1
        )
        traced.sample_losses = summarise_all([output.loss for output in result.outputs if output.loss.ndim])
        traced.random = random_state(trainer.parallel.device)
        return result

    def _note_update(self) -> None:
        """Completes the latest pass with how the weights have moved since it began."""
        weights, before, self._before = dict(self._trainer.model.named_parameters()), self._before, {}
        if not before:
            return
        traced = self._trace.passes[-1]
        for name, weight in before.items():
            old, new = values_in(weight), values_in(weights.get(name, weight))
            if old.shape == new.shape and (name in traced.gradients or not np.array_equal(old, new)):
                with np.errstate(all="ignore"):
                    traced.weights[name], traced.updates[name] = summarise(old), summarise(new - old)
        traced.rates = {
            f"{optimizer}/{group}".rstrip("/"): rate
            for optimizer, turn in self._trainer.step.turns.items()
            for group, rate in (turn.rates or {}).items()
        }

    def _evaluate(self, run: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        # Not all of the evaluator's passes are scored: some measure batch norm's statistics for an average.
        evaluator = self._trainer.evaluator
        with patch.object(evaluator, "forward", partial(self._score, evaluator.forward)):
            return run(*arguments, **keywords)

    def _score(self, forward: Callable[[Batch], Any], batch: Batch) -> Any:
        # Decoding calls each module again for every token.
        calls, most = self._trace.validation, _CALLS_PER_MODULE * len(list(self._trainer.model.modules()))
        is_wanted = self._validates_in_detail and not calls
        with (
            self._noting_16_bits("validation"),
            _recording_calls(self._trainer, calls, most) if is_wanted else nullcontext(),
        ):
            return forward(batch)


def _differ_in_rounding(tensor: Tensor, other: Tensor) -> bool:
    is_alike = (tensor.shape, tensor.dtype) == (other.shape, other.dtype)
    return is_alike and distance(summarise(tensor), summarise(other)) <= (
        GIVEN_ROUNDING if tensor.is_floating_point() else 0
    )


def _rows_of(batch: Batch) -> list[list[float]]:
    """Returns for each sample one projection of each field that has an axis of samples."""
    size, columns = len(batch.samples), []
    for values in (values_in(tensor) for tensor in tensors_in(batch.data) if size in tensor.shape[:2]):
        by_sample = np.nan_to_num(np.moveaxis(values, values.shape.index(size), 0), posinf=0, neginf=0)
        columns.append([project(row.reshape(-1))[0] for row in by_sample])
    return [[column[row] for column in columns] for row in range(size)]


@contextmanager
def _recording_calls(trainer: Trainer, calls: list[Call], most: float = math.inf) -> Iterator[None]:
    """Adds each call of the model's modules to `calls`. It adds no hook, since some layers then take another path."""
    names = {id(module): name or MODEL for name, module in trainer.model.named_modules()}
    events, device = count(), trainer.parallel.device

    def recorded(method: Callable[..., Any], entry: str) -> Callable[..., Any]:
        def call_module(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            # Activation checkpointing calls modules again in the backward pass.
            if id(module) not in names or is_in_backward() or len(calls) >= most:
                return method(module, *arguments, **keywords)
            kind, source = type(module).__name__, _source_of(method if entry in _ENTRIES else module.forward)
            inputs = summarise_all((arguments, keywords))
            call = Call(names[id(module)], kind, source, next(events), 0, [random_state(device)], inputs)
            # A view's gradient is the part that flows back through this call. Attention looks whether q is k.
            views = {
                id(given): given.view_as(given)
                for given in (*arguments, *keywords.values())
                if _learns(given)
            }
            _record_gradients(list(views.values()), call.input_gradients)
            output = method(
                module,
                *(views.get(id(given), given) for given in arguments),
                **{name: views.get(id(given), given) for name, given in keywords.items()},
            )
            call.left, call.outputs = next(events), summarise_all(output)
            call.random.append(random_state(device))
            _record_gradients(list(filter(_learns, tensors_in(output))), call.output_gradients)
            calls.append(call)
            return output

        return call_module

    entries = [(type(trainer.model), name) for name in _ENTRIES]
    with ExitStack() as patched:
        for owner, name in (nn.Module, "__call__"), *entries:
            if inspect.isfunction(method := inspect.getattr_static(owner, name, None)):
                patched.enter_context(patch.object(owner, name, recorded(method, name)))
        yield


def _learns(value: Any) -> bool:
    return type(value) is Tensor and is_dense(value) and value.requires_grad and torch.is_grad_enabled()


def _record_gradients(tensors: list[Tensor], gradients: list[Summary]) -> None:
    def note(index: int, gradient: Tensor | None) -> None:
        gradients[index] = NOTHING if gradient is None else summarise(gradient)

    for index, tensor in enumerate(tensors):
        gradients.append(NOTHING)
        tensor.register_hook(partial(note, index))


def _source_of(forward: Any) -> str:
    """Returns where a module's `forward` is written, or for one of a library's, the line that has called it."""
    if (code := getattr(inspect.unwrap(forward), "__code__", None)) and _is_own(code.co_filename):
        return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    # Above the model's own code comes the task, whose line would say nothing.
    frame = _own_frame()
    return _line_of(frame) if frame and isinstance(frame.f_locals.get("self"), nn.Module) else ""


def _own_frame() -> FrameType | None:
    """Returns the innermost frame that is not a library's, the tracer's, or one that only passes an operation on."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name in _INTERCEPTORS or not _is_own(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame


def _line_of(frame: FrameType | None) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _is_own(path: str) -> bool:
    return not is_installed(path) and os.path.basename(os.path.dirname(path)) not in ("locate", "kernels")
