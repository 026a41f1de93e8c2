"""Turns the sample of a user's dataset into what a person can look at."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from steadytrain.contracts import Image

THUMBNAIL = 128  # the longest side of a picture that is shown, in pixels
_SMALLEST_PICTURE, _NUMBERS_SHOWN = 8, 12


def shown(sample: Any, target_key: str | None) -> dict[str, str | Image]:
    """Returns a sample's inputs by name: as a picture where one has a picture's shape, and otherwise as text."""
    if isinstance(sample, Mapping):
        return {str(name): _shown(value) for name, value in sample.items() if name != target_key}
    inputs = sample[:-1] if isinstance(sample, tuple | list) else [sample]
    return {f"input {at + 1}" if inputs[1:] else "input": _shown(value) for at, value in enumerate(inputs)}


def _shown(value: Any) -> str | Image:
    if hasattr(value, "convert"):  # a Pillow image
        value = np.asarray(value.convert("RGB"))
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return str(value)
    pixels = np.moveaxis(value, 0, -1) if value.ndim == 3 and len(value) in (1, 3) else np.atleast_3d(value)
    if pixels.ndim == 3 and pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= _SMALLEST_PICTURE:
        stride = -(-max(pixels.shape) // THUMBNAIL)
        pixels = np.nan_to_num(pixels[::stride, ::stride].astype(float))
        # The dataset has normalised it in some way of its own, so it is stretched from black to white.
        return Image(torch.from_numpy((pixels - pixels.min()) / (np.ptp(pixels) or 1)).permute(2, 0, 1))
    numbers = [f"{number:.5g}" for number in value.ravel()[:_NUMBERS_SHOWN].tolist()]
    return ", ".join(numbers) + (f", … ({value.size:,} numbers)" if value.size > _NUMBERS_SHOWN else "")
