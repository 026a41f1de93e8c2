"""Copies a state to host memory, where training can no longer change it."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from threading import Thread
from typing import Any

import torch
from torch import Tensor

from steadytrain.tensors import is_sharded, local_part, map_tensors, tensors_in

_WORTH_RESERVING = 2**16  # bytes


class Copier:
    """Copies states into reused buffers, since fresh memory costs several times more to touch than to fill."""

    def __init__(self) -> None:
        self.is_new = True
        self._buffers: list[Tensor] = []
        self._touching: Thread | None = None

    def reserve(self, state: Any) -> None:
        """Allocates the buffers for a first copy of such a state, and touches their pages in the background."""
        tensors = {
            identity(tensor): tensor for tensor in map(Tensor.detach, tensors_in(state)) if _is_large(tensor)
        }
        self.is_new = False
        self._buffers = [torch.empty_like(tensor, device="cpu") for tensor in tensors.values()]
        if self._buffers:
            self._touching = Thread(target=_touch, args=[self._buffers], name="reserve")
            self._touching.start()

    def copy(self, state: Any, spared: Iterable[Tensor] = ()) -> Any:
        """Returns a host copy, overwriting the last one. Tied tensors stay tied; `spared` ones are not copied."""
        if self._touching:
            self._touching.join()
        spare = defaultdict(list)
        for buffer in reversed(self._buffers):
            spare[_form(buffer)].append(buffer)
        self.is_new, self._buffers = False, []
        copies = {identity(tensor): tensor.detach() for tensor in spared}

        def copy_once(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided:
                return tensor.detach().to("cpu", copy=True)
            if (key := identity(tensor)) not in copies:
                copies[key] = self._fill(spare[_form(tensor)], tensor.detach())
            return copies[key]

        return map_tensors(copy_once, state)

    def _fill(self, fitting: list[Tensor], tensor: Tensor) -> Tensor:
        if is_sharded(tensor):
            return tensor.to("cpu", copy=True)
        self._buffers.append(fitting.pop().copy_(tensor) if fitting else tensor.to("cpu", copy=True))
        return self._buffers[-1]


def _is_large(tensor: Tensor) -> bool:
    """Returns whether a tensor is worth a reserved buffer: large, and fully described by its bytes."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return is_plain and tensor.nbytes >= _WORTH_RESERVING


def _touch(buffers: list[Tensor]) -> None:
    for buffer in buffers:  # `zero_` would start a second team of threads beside training's
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def bytes_to_copy(state: Any) -> int:
    """Returns how many bytes this process's copy of a state would take. Tied tensors count once."""
    dense = (tensor for tensor in tensors_in(state) if tensor.layout == torch.strided)
    return sum({identity(tensor): local_part(tensor).nbytes for tensor in dense}.values())


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tied tensors.

    An address would not do: all empty shards have the same one, and the processes must agree on what is tied.
    """
    local = local_part(tensor)
    return local.untyped_storage(), local.storage_offset(), *_form(tensor)


def host_copy(state: Any) -> Any:
    """Returns a copy of a state with its tensors in fresh host memory."""
    return Copier().copy(state)
