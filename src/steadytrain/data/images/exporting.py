"""What an export of an image run carries: the resizing and scaling of its pictures, in torch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from steadytrain.data.predicting import Intake

_UNIT = 2.0**22  # Pillow's resampling weights are fixed-point numbers, with this as 1


def intake_of(
    size: int,
    fit: str,
    white: int,
    square: Callable[[Image.Image], np.ndarray],
    as_inputs: Callable[[Sequence[np.ndarray]], Tensor],
) -> Intake:
    """Returns the preprocessing for an export, with made-up samples to check it, so the run's images are not needed.

    `square` and `as_inputs` are the run's own steps, which give the expected inputs.
    """
    black, bright = as_inputs([np.full((size, size, 3), level, np.uint8) for level in (0, 255)])[:, :, :1, :1]
    coarse = np.random.default_rng(0).integers(256, size=(4, 5, 7, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels).resize((size + size // 2 + 5, size + 3)) for pixels in coarse]
    raw, inputs = torch.from_numpy(np.array(images)), as_inputs(list(map(square, images)))
    return Intake(_Pixels(size, fit, black, bright), "images", raw, 3, inputs, {"size": size, "white": white})


class _Pixels(nn.Module):
    """Resizes and scales (batch, height, width, 3) bytes, rounding exactly as Pillow's bilinear resizing does."""

    black: Tensor
    bright: Tensor

    def __init__(self, size: int, fit: str, black: Tensor, bright: Tensor) -> None:
        super().__init__()
        self.size, self.fit = size, fit
        self.register_buffer("black", black.clone())
        self.register_buffer("bright", bright.clone())

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).double()
        # The pixels' centres, along each axis.
        rows, columns = (torch.arange(side).double() + 0.5 for side in pixels.shape[2:])
        height, width = rows.max() + 0.5, columns.max() + 0.5
        for centres, side in (columns, width), (rows, height):
            weights = self._weights(centres, side, height.minimum(width) if self.fit == "crop" else side)
            pixels = (pixels @ weights / _UNIT + 0.5).floor().mT
        return self.black + pixels.float() / 255 * (self.bright - self.black)

    def _weights(self, centres: Tensor, side: Tensor, kept: Tensor) -> Tensor:
        """Returns each old pixel's share in each new one, along an axis of which the middle is `kept`."""
        step = kept / self.size
        targets = (side - kept) / 2 + (torch.arange(self.size).double() + 0.5) * step
        weights = (1 - (centres[:, None] - targets).abs() / step.clamp(min=1)).clamp(min=0)
        return (weights / weights.sum(0) * _UNIT + 0.5).floor()
