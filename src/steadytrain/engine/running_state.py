"""What every forward pass moves in the model, so that a dropped step can put it back."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.state.modules import buffer_slots
from steadytrain.state.packing import copied
from steadytrain.state.snapshot import Change
from steadytrain.tensors import is_dense


class Files(Protocol):
    """Where tensors that have not changed lie, so that they need no copy in memory."""

    def holds(self, tensor: Tensor) -> bool: ...
    def put_back(self, tensor: Tensor) -> None: ...


class RunningState:
    """What every forward pass moves: buffers, these parameters, and the tensors among `attributes`. Cheap enough to keep at each step."""

    def __init__(self, model: nn.Module, parameters: list[Tensor], files: Files) -> None:
        self._parameters, self._files = parameters, files
        self.follow(model, [])

    def follow(self, model: nn.Module, attributes: list[Change]) -> None:
        """Takes the buffers that the model has now, and the attributes that a rehearsal has seen move."""
        self._slots = [(module, name) for _, module, name in buffer_slots(model)]
        self.attributes = attributes

    def _tensors(self) -> list[Tensor | None]:
        return [getattr(module, name, None) for module, name in self._slots] + [*self._parameters]

    def copy(self) -> tuple[list[Tensor | None], list[Any]]:
        if not (self._slots or self._parameters or self.attributes):
            return [], []
        return self._copy_tensors(), [
            copied(one.value) if _is_small(one.value) else None for one in self.attributes
        ]

    def put_back(self, copies: tuple[list[Tensor | None], list[Any]]) -> None:
        self._put_back_tensors(copies[0])
        for attribute, before in zip(self.attributes, copies[1], strict=True):
            if before is not None:
                attribute.holder.set(attribute.name, before)

    def _copy_tensors(self) -> list[Tensor | None]:
        """A tensor that a file holds stands for itself."""
        return [
            one if one is None or self._files.holds(one) else one.detach().clone() for one in self._tensors()
        ]

    def _put_back_tensors(self, copies: list[Tensor | None]) -> None:
        for tensor, before in zip(self._tensors(), copies, strict=False):
            if tensor is not None and tensor is before:
                if not self._files.holds(tensor):
                    self._files.put_back(tensor)
            elif (
                tensor is not None
                and before is not None
                and tensor.shape == before.shape
                and 0 not in _strides(tensor)
            ):
                tensor.detach().copy_(before)


def _is_small(value: Any) -> bool:
    """Returns whether it is an array that may be a running statistic. A counter goes on, as the step's number does."""
    return (is_dense(value) or type(value) is np.ndarray) and value.nbytes <= 2**20


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """0 among them marks an expanded view, which cannot be written to."""
    return tensor.stride() if tensor.layout == torch.strided else ()
