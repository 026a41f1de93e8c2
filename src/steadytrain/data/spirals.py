"""A generated classification dataset: noisy spiral arms in the plane."""

import math

import torch
from torch.utils.data import TensorDataset

from steadytrain.contracts.settings import Count, Natural, NonNegative


class Spirals(TensorDataset):
    """Points in the plane, each labelled with its arm."""

    def __init__(self, size: Count, seed: Natural, arms: Count = 3, noise: NonNegative = 0.25) -> None:
        random = torch.Generator().manual_seed(seed)
        labels = torch.arange(size) % arms
        radius = 0.2 + 2.8 * torch.rand(size, generator=random)
        angle = 2 * radius + 2 * math.pi * labels / arms
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
        super().__init__(points + noise * torch.randn(size, 2, generator=random), labels)
