"""Turns on torch's deterministic kernels, and names the operations that ran without one."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import use_deterministic_algorithms
from steadytrain.tensors import nodes_behind

Determinism = bool | Literal["auto", "warn"]  # the last two mean the same

_COMPLAINT = (
    r"(.+?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)
_MEMORY: Any = torch.utils.deterministic


def set_determinism(wanted: Determinism) -> None:
    """Sets torch's deterministic mode. An operation with no such kernel raises under True, and warns under "auto"."""
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    use_deterministic_algorithms(bool(wanted), warn_only=isinstance(wanted, str))
    # Filling every new tensor costs time, and helps only code that reads what it has not written.
    _MEMORY.fill_uninitialized_memory = wanted is True


def tell_compiler_of_determinism() -> None:
    """Passes the deterministic mode on to torch's compiler, which misses it if it was imported after the setting."""
    torch.use_deterministic_algorithms(
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )


@contextmanager
def determinism_preserved() -> Iterator[None]:
    """Restores what `set_determinism` sets, when the block ends."""
    is_on, fills = torch.are_deterministic_algorithms_enabled(), _MEMORY.fill_uninitialized_memory
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_workspace = "CUBLAS_WORKSPACE_CONFIG" in os.environ
    try:
        yield
    finally:
        use_deterministic_algorithms(is_on, warn_only=warn_only)
        _MEMORY.fill_uninitialized_memory = fills
        if not had_workspace:
            os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


@contextmanager
def naming_nondeterminism(operations: set[str]) -> Iterator[None]:
    """Collects in `operations` the nondeterministic operations that torch warns of, in place of the warnings.

    If torch refuses such an operation, its error becomes a `UsageError` that says what to do.
    """
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Any, *place: Any, **more: Any) -> None:
            if complaint := re.match(_COMPLAINT, str(message)):
                operations.add(complaint[1])
            else:
                show(message, *place, **more)

        warnings.filterwarnings("always", _COMPLAINT)
        warnings.showwarning = note
        try:
            yield
        except RuntimeError as error:
            if not (complaint := re.match(_COMPLAINT, str(error))):
                raise
            raise UsageError(
                f"trainer.deterministic=true, but torch has no deterministic form of {complaint[1]}. Replace that "
                "operation (docs/devices.md has ways), or use trainer.deterministic=auto, with which a resume is "
                "not bit-exact."
            ) from error


def make_attention_deterministic(objective: Tensor) -> bool:
    """Makes fused attention deterministic in the objective's backward pass, and returns whether it hooked any.

    Those kernels ignore the deterministic mode under `warn_only`, so hooks make it strict while they run.
    """
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    nodes = [node for node in nodes_behind(objective) if node.name().startswith("ScaledDotProduct")]
    for node in nodes:
        node.register_prehook(lambda _: use_deterministic_algorithms(True, warn_only=False))
        node.register_hook(lambda *_: use_deterministic_algorithms(True, warn_only=True))
    return bool(nodes)
