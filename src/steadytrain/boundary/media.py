"""Converts images, text and histograms to the form that loggers get, and to and from plain values for JSON."""

import base64
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from steadytrain.boundary.scalars import as_scalar
from steadytrain.contracts import Histogram, Image, Media, Output, Text, Values
from steadytrain.errors import UsageError
from steadytrain.tensors import whole

_BINS = 64
_CHANNELS = (1, 3, 4)
_MOST_PIXELS, _MOST_CHARACTERS = 2**23, 2**20


def as_logged(value: Any, name: str) -> float | Media:
    """Returns a value as loggers get it: a float, or media that share no memory with it. Errors use `name`."""
    if isinstance(value, Image):
        return Image(_pixels(value.pixels, name))
    if isinstance(value, Histogram):
        return _binned(value, name)
    if not isinstance(value, Text):
        return as_scalar(value, name)
    if not (isinstance(value.text, str) and len(value.text) <= _MOST_CHARACTERS):
        raise UsageError(f"{name}: a Text takes a string of at most {_MOST_CHARACTERS:,} characters.")
    return value


def apart(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Media]]:
    """Splits values by tag into two dicts: the numbers, and the media."""
    media = {tag: value for tag, value in values.items() if isinstance(value, Media)}
    return {tag: value for tag, value in values.items() if tag not in media}, media


def take_media(output: Output) -> dict[str, Media]:
    """Removes the media from an output's metrics, since they cannot be added up, and returns them."""
    output.metrics, media = apart(output.metrics)
    return media


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = whole(values.detach())
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _pixels(given: Any, name: str) -> np.ndarray:
    if hasattr(given, "convert"):  # a Pillow image
        given = given.convert("RGBA" if "A" in given.mode else "RGB")
    pixels = _array(given)
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim in (3, 4) and shape[-3] in _CHANNELS:
        # If either axis could be the channels, they come first in a tensor and last in an array.
        is_last = shape[-1] in _CHANNELS and not torch.is_tensor(given)
        pixels = pixels if is_last else np.moveaxis(pixels, -3, -1)
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in _CHANNELS or not pixels.size:
        raise UsageError(
            f"{name}: an Image takes (height, width), with 1, 3 or 4 channels before or after, or a batch of those "
            f"with channels; not {shape}."
        )
    if pixels.size > _MOST_PIXELS * pixels.shape[-1]:
        raise UsageError(f"{name}: an Image may have {_MOST_PIXELS:,} pixels, and {shape} has more.")
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255 + 0.5
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return _grid(pixels) if pixels.ndim == 4 else pixels


def _grid(images: np.ndarray) -> np.ndarray:
    columns = math.ceil(math.sqrt(len(images)))
    cells = np.pad(images, [(0, -len(images) % columns), (1, 1), (1, 1), (0, 0)])
    return np.vstack([np.hstack(list(row)) for row in np.split(cells, len(cells) // columns)])


def _binned(histogram: Histogram, name: str) -> Histogram:
    values = _array(histogram.values).astype(np.float64).ravel()
    if histogram.edges is None:
        values = values[np.isfinite(values)].clip(-1e300, 1e300)  # so that their range is finite too
        low, high = (values.min(), values.max()) if len(values) else (0, 1)
        edges = np.linspace(low, high, _BINS + 1)
        return Histogram(np.histogram(values, edges)[0].tolist(), edges.tolist())
    edges = _array(histogram.edges).astype(np.float64).ravel()
    if len(edges) != len(values) + 1 or not np.isfinite([*values, *edges]).all():
        raise UsageError(f"{name}: a Histogram needs one more edge than counts, and all finite.")
    return Histogram(values.tolist(), edges.tolist())


def to_pillow(image: Image) -> Any:
    """Converts an image from `as_logged` to a Pillow image."""
    import PIL.Image

    return PIL.Image.fromarray(image.pixels[..., 0] if image.pixels.shape[2] == 1 else image.pixels)


def png(image: Image) -> bytes:
    """Encodes an image from `as_logged` as a PNG file."""
    file = io.BytesIO()
    to_pillow(image).save(file, "PNG")
    return file.getvalue()


def to_plain(values: Values) -> dict[str, Any]:
    """Converts values from `as_logged` to what JSON can hold. These forms are part of the disk format."""

    def plain(value: float | Media) -> Any:
        if isinstance(value, Image):
            return {"png": base64.b64encode(png(value)).decode()}
        return vars(value) if isinstance(value, Media) else value

    return {tag: plain(value) for tag, value in values.items()}


def from_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuilds the values that `to_plain` converted."""

    def media(plain: dict[str, Any]) -> Media:
        if "png" not in plain:
            return Text(**plain) if "text" in plain else Histogram(**plain)
        import PIL.Image

        image = PIL.Image.open(io.BytesIO(base64.b64decode(plain["png"])), formats=["PNG"])
        return Image(np.atleast_3d(np.asarray(image)))

    return {tag: media(value) if isinstance(value, dict) else value for tag, value in values.items()}
