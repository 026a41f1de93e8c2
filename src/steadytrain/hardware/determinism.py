"""Deterministic kernels, and the names of the operations that ran without one."""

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
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    use_deterministic_algorithms(bool(wanted), warn_only=isinstance(wanted, str))
    # Filling every new tensor costs time, and helps only code that reads what it has not written.
    _MEMORY.fill_uninitialized_memory = wanted is True


def tell_compiler_of_determinism() -> None:
    torch.use_deterministic_algorithms(
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )


@contextmanager
def determinism_preserved() -> Iterator[None]:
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
    """Adds to `operations` each that torch warns of, and rewords the error of one that it refuses."""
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
    """Prepares one backward pass, and returns whether it has fused attention.

    Those kernels have a deterministic form, but take it only while torch refuses all others.
    """
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    nodes = [node for node in nodes_behind(objective) if node.name().startswith("ScaledDotProduct")]
    for node in nodes:
        node.register_prehook(lambda _: use_deterministic_algorithms(True, warn_only=False))
        node.register_hook(lambda *_: use_deterministic_algorithms(True, warn_only=True))
    return bool(nodes)
