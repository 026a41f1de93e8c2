"""Dropout that draws 16 random bits an element: torch's CPU form spends most of its time on the draw."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LEVELS = 2**16


def dropout_mask(like: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Returns a mask that is 0 with probability `rate` and else 1 / (1 - rate), in `like`'s dtype and device.

    On the CPU the rate is rounded down to a multiple of 1/65536.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be at least 0 and below 1, not {rate}.")
    if not like.is_cpu or torch.compiler.is_compiling():
        return (torch.rand(*shape, device=like.device) >= rate).to(like.dtype) / (1 - rate)
    size = math.prod(shape)
    dropped = int(rate * _LEVELS)
    bits = torch.empty((size + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[:size].view(*shape)
    kept = (draws >= dropped - _LEVELS // 2).view(torch.uint8)
    return kept.to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))


def dropout(values: Tensor, rate: float, shape: Sequence[int] | None = None) -> Tensor:
    """Applies dropout, even outside training. A `shape` with ones shares the mask along those axes."""
    return values * dropout_mask(values, shape or values.shape, rate) if rate else values
