"""Stores frozen tensors as files of raw bytes. A file's name is the checksum of what it holds."""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from steadytrain.errors import UsageError
from steadytrain.files.io import replacing
from steadytrain.tensors import is_sharded, local_part, placed_like

_BLOCK_BYTES = 2**20


def checksum(tensor: Tensor) -> str:
    """Returns the checksum of this process's part of a tensor. It is computed on the tensor's own device."""
    return _checksum_of(_blocks(local_part(tensor)))


def _blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8).split(_BLOCK_BYTES) if len(flat) else ()  # a shard may be empty


def _checksum_of(blocks: Iterable[Tensor]) -> str:
    """Each block's 32-bit words are weighted and summed, modulo 2**64, and the sums are hashed in order."""
    sums, size = [], 0
    for block in blocks:
        size += len(block)
        if len(block) % 4 or block.storage_offset() % 4:
            block = F.pad(block, (0, -len(block) % 4))
        words = block.view(torch.int32)
        sums.append((words * _weights(words.device)[: len(words)]).sum())
    listed = torch.stack(sums).tolist() if sums else []
    return hashlib.sha256(repr((size, listed)).encode()).hexdigest()[:32]


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Returns the checksum's fixed multipliers. They are odd, so that a change to one word always shows."""
    drawn = bytearray(hashlib.shake_128().digest(2 * _BLOCK_BYTES))
    return (torch.frombuffer(drawn, dtype=torch.int64) | 1).to(device)


def write_bytes(tensor: Tensor, path: Path) -> None:
    """Writes a tensor's raw bytes to a file, which appears only when whole."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        for block in _blocks(tensor):
            file.write(block.cpu().numpy().data)


def _read_blocks(path: Path) -> Iterator[Tensor]:
    """Yields a file's blocks. They share a buffer, so each is valid only until the next is read."""
    buffer = torch.empty(_BLOCK_BYTES, dtype=torch.uint8)
    with path.open("rb") as file:
        while size := file.readinto(buffer.numpy().data):
            yield buffer[:size]


def is_in_file(tensor: Tensor, path: Path) -> bool:
    """Returns whether a file holds exactly the tensor's bytes."""
    pairs = zip(_blocks(tensor), _read_blocks(path), strict=True)
    return path.stat().st_size == tensor.nbytes and all(own.cpu().equal(read) for own, read in pairs)


def is_sound(path: Path) -> bool:
    """Returns whether a file can be read, and its contents have the checksum that is its name."""
    try:
        return _checksum_of(_read_blocks(path)) == path.name
    except OSError:
        return False


@dataclass(frozen=True)
class Stored:
    """Stands in a state for a tensor whose values are in a file."""

    path: Path
    dtype: torch.dtype
    shape: torch.Size
    owner: str  # its first name in the model: tensors that are merely equal share a file, but are not tied

    def mapped(self) -> Tensor:
        """Returns the tensor mapped from its file, so that it takes no memory until it is read."""
        return torch.from_file(str(self.path), size=self.shape.numel(), dtype=self.dtype).view(self.shape)

    def for_loading_into(self, tensor: Any) -> Tensor:
        """Returns the stored values, to be loaded into `tensor`, and refuses a damaged file.

        Where it can, it saves memory by reading them straight into `tensor`, a block at a time, and returning that.
        It reads nothing if `tensor` already has these values.
        """
        fits = (
            isinstance(tensor, Tensor)
            and not is_lazy(tensor)
            and (tensor.shape, tensor.dtype) == (self.shape, self.dtype)
        )
        direct = fits and not is_sharded(tensor) and tensor.is_contiguous()
        if direct and checksum(tensor) == self.path.name:
            return tensor.detach()
        if not is_sound(self.path):
            raise UsageError(f"{self.path}, which holds the frozen {self.owner}, is missing or damaged.")
        if not direct:
            return placed_like(self.mapped(), tensor) if fits else self.mapped().clone()
        for own, read in zip(_blocks(tensor), _read_blocks(self.path), strict=True):
            own.copy_(read)
        return tensor.detach()
