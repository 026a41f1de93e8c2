"""A small convolutional network for images of any size."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction
from steadytrain.errors import UsageError


class CNN(nn.Module):
    """Stages of two convolutions with batch norm, then the mean and the maximum over the image."""

    domain = "samples"

    def __init__(
        self,
        output_size: Count | None = None,
        input_channels: Count = 3,
        width: Count = 16,
        stages: Count | None = 4,
        dropout: Fraction = 0.1,
        channels_last: bool = False,
        input_size: Count | None = None,
    ) -> None:
        super().__init__()
        if output_size is None:
            raise UsageError("model.output_size cannot be read off this data. Set it.")
        self.input_channels, self.dropout, self.channels_last = input_channels, dropout, channels_last
        if stages is None:  # as many as leave about four pixels a side
            side = ((input_size or 3 * 64**2) / input_channels) ** 0.5
            stages = min(max(round(math.log2(side / 4)), 2), 5)
        widths = [input_channels, *(width * 2**stage for stage in range(stages))]
        self.stages = nn.ModuleList(
            nn.Sequential(*_convolution(inputs, outputs, stride=2), *_convolution(outputs, outputs, stride=1))
            for inputs, outputs in pairwise(widths)
        )
        self.head = nn.Linear(2 * widths[-1], output_size)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != self.input_channels:
            raise UsageError(
                f"model=cnn takes (batch, {self.input_channels}, height, width), not {tuple(images.shape)}. "
                "model.input_channels sets the second."
            )
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            images = stage(images)
        pooled = torch.cat([images.mean((2, 3)), images.amax((2, 3))], 1)
        return self.head(F.dropout(pooled, self.dropout, self.training))


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
