"""The device, the precision, and process-wide settings of torch."""

import contextlib
import ctypes
import os
import sys
from typing import Any, Literal

import torch

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.kernels import has_fast_bfloat16

Precision = Literal["fp32", "bf16", "fp16", "auto"]

DEFAULT_THREADS = torch.get_num_threads()


def choose_device(name: str, key: str = "trainer.device") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name in ("cpu", "mps"):
        if name == "mps" and not torch.backends.mps.is_available():
            raise UsageError(f"{key}=mps, but this torch sees no Apple GPU. Use {key}=cpu.")
        return torch.device(name)
    if kind != "cuda" or (number and not number.isdigit()):
        raise UsageError(f"{key} must be auto, cpu, cuda, cuda:N or mps, not '{name}'.")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise UsageError(f"{key}={name} would put every process on one GPU. Under torchrun, use {key}=cuda.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"{key}={name}, but this torch sees {torch.cuda.device_count()} CUDA devices. Use {key}=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and has_fast_bfloat16() else "fp32"


def autocast(precision: Precision, device: torch.device) -> Any:
    precision = resolve_precision(precision, device)
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def configure_torch(threads: int | None, deterministic: bool, owns_process: bool = True) -> None:
    """Sets all that it covers, since a sweep's jobs share a process; in a caller's, only what can be put back."""
    if owns_process:
        # Tiny probabilities slow the output layer by half. Worker threads inherit this only if they start later.
        torch.set_flush_denormal(True)
        _keep_freed_memory()
    if threads or owns_process:
        torch.set_num_threads(threads or DEFAULT_THREADS)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(deterministic)


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and each step then faults them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


class LossScaler:
    """`torch.amp.GradScaler`'s rule on a host float: the norm already tells of overflow, without a second wait."""

    def __init__(self, enabled: bool) -> None:
        self.is_on = enabled
        self.scale = 2.0**16 if enabled else 1.0
        self._finite_steps = 0

    def can_shrink(self) -> bool:
        return self.is_on and self.scale > 1

    def update(self, overflow: bool) -> None:
        self._finite_steps = 0 if overflow else self._finite_steps + 1
        if overflow or self._finite_steps % 2000 == 0:
            self.scale *= 0.5 if overflow else 2.0

    def state_dict(self) -> State:
        return {"scale": self.scale, "sound_steps": self._finite_steps} if self.is_on else {}

    def load_state_dict(self, state: State) -> None:
        if state and self.is_on:
            self.scale, self._finite_steps = state["scale"], state["sound_steps"]
