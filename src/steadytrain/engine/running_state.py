"""Copies what a forward pass changes, such as batch norm's statistics, so that a dropped step can put it back."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.state.modules import buffer_slots
from steadytrain.state.packing import copied
from steadytrain.state.snapshot import Change
from steadytrain.tensors import is_dense


class Files(Protocol):
    """The files of frozen tensors, which spare those tensors a copy in memory."""

    def holds(self, tensor: Tensor) -> bool:
        """Returns whether a file has this tensor's present values."""

    def put_back(self, tensor: Tensor) -> None:
        """Restores a tensor's values from its file."""


class RunningState:
    """Copies and restores buffers, these parameters, and small arrays among `attributes`. It runs at every step."""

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
        """Returns copies of the present values, for `put_back`."""
        if not (self._slots or self._parameters or self.attributes):
            return [], []
        return self._copy_tensors(), [
            copied(attribute.value) if _is_small(attribute.value) else None for attribute in self.attributes
        ]

    def put_back(self, copies: tuple[list[Tensor | None], list[Any]]) -> None:
        """Restores the values that `copy` returned."""
        self._put_back_tensors(copies[0])
        for attribute, before in zip(self.attributes, copies[1], strict=True):
            if before is not None:
                attribute.holder.set(attribute.name, before)

    def _copy_tensors(self) -> list[Tensor | None]:
        """Clones the tensors, except those that a file holds, which are returned themselves."""
        return [
            tensor if tensor is None or self._files.holds(tensor) else tensor.detach().clone()
            for tensor in self._tensors()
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
    """Returns whether a value is an array that may be a running statistic.

    A counter goes on after a dropped step, as the step's number does.
    """
    return (is_dense(value) or type(value) is np.ndarray) and value.nbytes <= 2**20


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns a tensor's strides, if any. A 0 among them marks an expanded view, which cannot be written to."""
    return tensor.stride() if tensor.layout == torch.strided else ()
