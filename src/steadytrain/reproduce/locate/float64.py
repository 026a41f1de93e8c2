"""Runs a trainer in float64, which tells rounding from a change without a guess at how large rounding may be.

Two ways to compute the same formula differ by about 1e-7 in float32, and an ill-conditioned step can make that 1e-2.
In float64 they differ a billion times less. A change to the formula stays as large as it was.
A cast to 16 bits would vanish like rounding, so it is noted, and the sides are compared in whether they have any.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from steadytrain.contracts import State
from steadytrain.engine import Trainer, probe_trials
from steadytrain.hardware.torch_private import intercepting_operations
from steadytrain.launch.context import Builder, ScratchRun
from steadytrain.tensors import map_tensors

_OF_16_BITS = (torch.float16, torch.bfloat16)
_NARROW = (torch.float32, *_OF_16_BITS)
_STATE_WITH_ITS_OWN_TYPES = ("optimizer", "optimizers", "policies", "update", "task")
_listeners: list[Callable[[], None]] = []


class Float64Run(ScratchRun):
    """Builds a run whose model, steps and validation are in float64. Its data is read as always, and then widened."""

    @contextmanager
    def built(self, build: Builder) -> Iterator[Trainer]:
        self.config["trainer"] = self.config["trainer"] | {"precision": "fp32", "log_samples": 0}
        with super().built(build) as trainer, ExitStack() as wrapped:
            step, evaluator = trainer.step, trainer.evaluator
            # These are all the ways from a batch to the model.
            for owner, name in (
                (step, "run"),
                (step, "rehearse"),
                (evaluator, "forward"),
                (probe_trials, "run_loss"),
            ):
                wrapped.enter_context(patch.object(owner, name, partial(_call_widened, getattr(owner, name))))
            yield trainer

    def _given_or_built(self, key: str, build_part: Builder) -> Any:
        # First weights that are drawn in float32 would differ between processors by float32's rounding.
        with _by_default() if key == "model" else nullcontext():
            part = super()._given_or_built(key, build_part)
        return part.double() if key == "model" and isinstance(part, torch.nn.Module) else part

    def _initialise_model(self, build_task: Builder) -> None:
        with _computing_in_float64():  # A lazy module gets its shapes from a dry run.
            super()._initialise_model(build_task)


@contextmanager
def noting_16_bits(listener: Callable[[], None]) -> Iterator[None]:
    """Calls the innermost listener wherever a `Float64Run` passes over a wish to compute in 16 bits."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def _note_16_bits() -> None:
    if _listeners:
        _listeners[-1]()


def widened_state(state: State) -> State:
    """Returns a state for a `Float64Run`. Weights and buffers need nothing, since loading copies into them."""
    return {
        side: {
            name: _widened(part) if name in _STATE_WITH_ITS_OWN_TYPES else part
            for name, part in parts.items()
        }
        for side, parts in state.items()
    }


def _widened(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, tree)


def _call_widened(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    arguments = _widened(arguments)
    with _computing_in_float64():
        return function(*arguments, **keywords)


@contextmanager
def _by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _computing_in_float64() -> Iterator[None]:
    def set_autocast(
        *arguments: Any,
    ) -> None:  # Autocast leaves float64 alone, so no operation would show it.
        if arguments[-1]:
            _note_16_bits()
        original(*arguments)

    original = torch.set_autocast_enabled
    with (
        _by_default(),
        intercepting_operations(_operate),
        patch.object(torch, "set_autocast_enabled", set_autocast),
    ):
        yield


def _operate(operation: Any, aliases: bool, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs one of torch's operations with float64 wherever the code names a narrower type, as in `.float()`."""
    if aliases:  # A widened copy would not be the tensor that is to be viewed or written.
        return operation(*arguments, **keywords)
    return operation(
        *map(_argument, arguments), **{name: _argument(value) for name, value in keywords.items()}
    )


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_argument, value))
    kind = value.dtype if isinstance(value, Tensor) else value
    if not (isinstance(kind, torch.dtype) and kind in _NARROW):
        return value
    if kind in _OF_16_BITS:
        _note_16_bits()
    return value.double() if isinstance(value, Tensor) else torch.float64
