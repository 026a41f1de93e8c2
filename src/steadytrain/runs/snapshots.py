"""Host copies of a state, which training can no longer change."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from steadytrain.tensors import is_sharded, local_part, map_tensors, tensors_in


class Copier:
    """Keeps its buffers for the next copy: fresh memory costs several times more to touch than to fill."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def copy(self, state: Any, spared: Iterable[Tensor] = ()) -> Any:
        """Overwrites this copier's previous copy. Tied tensors stay tied, and `spared` ones are not copied."""
        spare, self._buffers = self._buffers[::-1], []
        copies = {identity(tensor): tensor.detach() for tensor in spared}

        def copy_once(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided:
                return tensor.detach().to("cpu", copy=True)
            if (key := identity(tensor)) not in copies:
                copies[key] = _fill(spare.pop() if spare else None, tensor.detach())
                self._buffers.append(copies[key])
            return copies[key]

        return map_tensors(copy_once, state)


def bytes_to_copy(state: Any) -> int:
    dense = (one for one in tensors_in(state) if one.layout == torch.strided)
    return sum({identity(one): local_part(one).nbytes for one in dense}.values())


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Not its address: all empty shards have the same, and the processes must agree on what is tied."""
    local = local_part(tensor)
    return local.untyped_storage(), local.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _fill(buffer: Tensor | None, tensor: Tensor) -> Tensor:
    if buffer is None or is_sharded(tensor) or is_sharded(buffer):
        return tensor.to("cpu", copy=True)
    if (buffer.shape, buffer.stride(), buffer.dtype) != (tensor.shape, tensor.stride(), tensor.dtype):
        return tensor.to("cpu", copy=True)
    return buffer.copy_(tensor)


def snapshot(state: Any) -> Any:
    return Copier().copy(state)
