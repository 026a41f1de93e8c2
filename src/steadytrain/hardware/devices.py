"""Chooses the device and the precision, scales fp16 losses, and sets torch's process-wide settings."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.hardware.determinism import Determinism, set_determinism
from steadytrain.hardware.processes import under_torchrun

log = logging.getLogger(__name__)

Precision = Literal["fp32", "bf16", "fp16", "auto"]

DEFAULT_THREADS = torch.get_num_threads()


def choose_device(name: str, key: str = "trainer.device") -> torch.device:
    """Returns this process's device for a name such as "auto" or "cuda:1". A CUDA device is also made current.

    `key` is the setting or option that an error message tells the user to change.
    """
    everywhere, here = (int(os.environ.get(size, "1")) for size in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    is_alone = everywhere == 1 or not under_torchrun()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        if name == "mps" and not is_alone:
            log.warning("Several processes cannot share an Apple GPU, so they train on the CPU.")
            name = "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError(f"{key}=mps, but this torch sees no Apple GPU. Use {key}=cpu.")
    if name == "mps" and not is_alone:
        raise UsageError(f"MPS has no collectives, so it takes one process. Drop torchrun, or use {key}=cpu.")
    return torch.device(name) if name in ("cpu", "mps") else _cuda_device(name, key, here)


def _cuda_device(name: str, key: str, processes_here: int) -> torch.device:
    (kind, _, number), gpus = name.partition(":"), torch.cuda.device_count()
    if kind != "cuda" or (number and not number.isdigit()):
        raise UsageError(f"{key} must be auto, cpu, cuda, cuda:N or mps, not '{name}'.")
    if number and processes_here > 1:
        raise UsageError(f"{key}={name} would put every process on one GPU. Under torchrun, use {key}=cuda.")
    if 0 < gpus < processes_here:
        raise UsageError(
            f"torchrun has started {processes_here} processes on {platform.node()}, and each needs a GPU of its own, "
            f"but torch sees {gpus}. Use --nproc-per-node {gpus}, or {key}=cpu."
        )
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        other_build = "" if torch.backends.cuda.is_built() else " It was built without CUDA; see make setup."
        raise UsageError(
            f"{key}={name}, but this torch sees {gpus} CUDA devices.{other_build} Use {key}=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    """Returns the precision, with "auto" resolved to bf16 if the device has it natively, and otherwise to fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and has_fast_bfloat16() else "fp32"


def autocast_dtype(precision: Precision, device: torch.device) -> torch.dtype | None:
    """Returns the dtype to autocast to, or None for fp32."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(resolve_precision(precision, device))


def configure_torch(threads: int | None, deterministic: Determinism, owns_process: bool = True) -> None:
    """Sets torch's thread count and determinism, and tunes the process for speed.

    A sweep's jobs share a process, so every call sets everything. Without `owns_process`, as in a notebook, it sets
    only what can be put back.
    """
    if owns_process:
        # Tiny probabilities slow the output layer by half. Worker threads inherit this only if they start later.
        torch.set_flush_denormal(True)
        _keep_freed_memory()
    if threads or owns_process:
        torch.set_num_threads(threads or DEFAULT_THREADS)
    set_determinism(deterministic)


def tf32_in_force() -> dict[str, bool]:
    """Returns whether a GPU may use TF32, which rounds inputs to 10 bits, for each of matmul, conv and rnn."""
    backends: Any = torch.backends
    kinds = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    return {name: kind.fp32_precision == "tf32" for name, kind in kinds.items()}


@contextlib.contextmanager
def using_tf32(allowed: bool | None) -> Iterator[None]:
    """Allows or forbids TF32 within the block. None leaves the choice to torch and to the user's code."""
    if allowed is None:
        yield
        return
    # These older switches also set the newer ones. The other way round, code that reads them would raise.
    matmul, cudnn, before = torch.backends.cuda.matmul, torch.backends.cudnn, tf32_in_force()
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before["matmul"], before["conv"]


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and each step then faults them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)  # the most that an older glibc accepts
        mallopt(mmap_threshold, 2**28)  # room for a large embedding's gradient


def return_freed_memory() -> None:
    """Hands all freed memory back to the kernel, after work that will not come again. Only glibc has to be asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None:
        trim(0)


def synchronize(device: torch.device) -> None:
    """Waits until the device has finished its queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


class LossScaler:
    """Keeps the fp16 loss scale, by the rule of `torch.amp.GradScaler`.

    The scale is a Python float. The gradient norm already shows an overflow, which saves a second wait for the GPU.
    """

    def __init__(self, enabled: bool) -> None:
        self.is_on = enabled
        self.scale = 2.0**16 if enabled else 1.0
        self._finite_steps = 0

    def can_shrink(self) -> bool:
        """Returns whether the scale is above 1, so that a non-finite gradient may still be a mere overflow."""
        return self.is_on and self.scale > 1

    def update(self, overflow: bool) -> None:
        """Halves the scale after an overflow, and doubles it after every 2,000 steps in a row without one."""
        self._finite_steps = 0 if overflow else self._finite_steps + 1
        if overflow or self._finite_steps % 2000 == 0:
            self.scale *= 0.5 if overflow else 2.0

    def state_dict(self) -> State:
        return {"scale": self.scale, "sound_steps": self._finite_steps} if self.is_on else {}

    def load_state_dict(self, state: State) -> None:
        if state and self.is_on:
            self.scale, self._finite_steps = state["scale"], state["sound_steps"]


@functools.cache
def processor_flags() -> frozenset[str]:
    """Returns the CPU's vendor and flags, on Linux. Kernels are chosen by these: by a timing, runs would differ."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return frozenset(file.read(8192).split())
    except OSError:
        return frozenset()


def processor_name() -> str:
    """Returns the CPU's architecture and vector instructions, and on Linux its vendor, by which kernels are chosen."""
    vendors = processor_flags() & {"GenuineIntel", "AuthenticAMD"}
    return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *vendors])


def has_fast_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions, and torch has oneDNN to use them."""
    return "avx512_bf16" in processor_flags() and torch.backends.mkldnn.is_available()
