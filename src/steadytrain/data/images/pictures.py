"""Reads an image file as upright RGB, and augments, resizes and scales it for the model."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from steadytrain.errors import UsageError
from steadytrain.files.limits import LimitError

ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
MOST_PIXELS = 80_000_000
# Only these are opened, since Pillow runs an external program for some other formats.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_SMALLEST_CROP = 0.7  # of the area
_SHIFT = 1 / 24  # of the side, at most
WHITE = 65535  # the value of white in a 16-bit file that uses all its bits


def read_image(path: Path, least_side: int | None = None, white: int = WHITE) -> Image.Image:
    """Returns an image as upright 8-bit RGB. `white` is the value that becomes 255 in a 16-bit file.

    With `least_side`, a much larger image is shrunk while it is read, but not below that side.
    """
    with _opened(path) as file:
        if least_side:
            file.draft("RGB", (least_side, least_side))
        if file.mode.startswith("I") or (white < WHITE and _has_deep_colour(file)):
            image = _from_16_bits(_deep_values(file, path), white)
        else:
            image = _as_rgb(ImageOps.exif_transpose(file))
    return image.reduce(max(1, min(image.size) // least_side)) if least_side else image


def white_of(path: Path) -> int:
    """Returns the greatest value of the 8, 10, 12, 14 or 16 bits that a 16-bit file uses; and 0 for any other file."""
    with _opened(path) as file:
        if not (file.mode.startswith("I") or _has_deep_colour(file)):
            return 0
        values = np.atleast_3d(_deep_values(file, path))[..., :3]
    brightest = np.quantile(values, 0.999, method="lower")  # ignoring a sensor's few hot pixels
    return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    too_large = LimitError(path, f"it has more than {MOST_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_known_formats()) as file:
            if file.width * file.height > MOST_PIXELS:
                raise too_large
            yield file
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(f"{path} cannot be read ({cause}). Mend or remove it.") from error


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _has_deep_colour(file: Any) -> bool:
    return (
        file.mode in ("RGB", "RGBA")
        and any(";16" in str(tile.args) for tile in file.tile)
        and file.format != "BMP"
    )


def _deep_values(file: Any, path: Path) -> np.ndarray:
    values = np.asarray(ImageOps.exif_transpose(file), np.float32)
    if file.mode.startswith("I"):
        _check_scale(values, WHITE)
        return values

    def with_other_byte_order(arguments: Any) -> Any:
        if not isinstance(arguments, str):
            return with_other_byte_order(arguments[0]), *arguments[1:]
        return arguments[:-1] + ("L" if arguments.endswith("B") else "B")

    # Of 16-bit colour Pillow keeps only the high bytes. Told that the order is the other one, it gives the low ones.
    with _opened(path) as again:
        again.tile = [tile._replace(args=with_other_byte_order(tile.args)) for tile in again.tile]
        return values * 256 + np.asarray(ImageOps.exif_transpose(again))


def _from_16_bits(values: np.ndarray, white: int) -> Image.Image:
    if white < WHITE and np.median(values[..., :3] if values.ndim == 3 else values) > white:
        raise ValueError(f"most of its values are above {white:,}, which was white in training")
    scaled = values * (255 / white)
    if values.shape[2:] == (4,):  # opacity uses all the bits
        scaled[..., 3] = values[..., 3] * (255 / WHITE)
    return _as_rgb(Image.fromarray(scaled.round().clip(max=255).astype(np.uint8)))


def _check_scale(values: np.ndarray, most: int) -> None:
    if values.min() < 0 or values.max() > most:
        raise ValueError(f"its values, from {values.min():g} to {values.max():g}, are on no known scale")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        _check_scale(values := np.nan_to_num(np.asarray(image, np.float32)), 255)
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def augmented(image: Image.Image, kinds: Collection[str]) -> Image.Image:
    """Returns an image randomly cropped and flipped, as far as `kinds` names "crop" and "flip".

    It draws from torch's global generator, which the stream seeds for each sample.
    """
    area, stretch, left, top, flip = torch.rand(5).tolist()
    if "crop" in kinds:
        area, stretch = 1 - area * (1 - _SMALLEST_CROP), (4 / 3) ** (stretch - 0.5)
        width = max(1, round(image.width * min(1, math.sqrt(area * stretch))))
        height = max(1, round(image.height * min(1, math.sqrt(area / stretch))))
        x, y = int(left * (image.width - width + 1)), int(top * (image.height - height + 1))
        image = image.crop((x, y, x + width, y + height))
    return ImageOps.mirror(image) if "flip" in kinds and flip < 0.5 else image


def shifted(pixels: np.ndarray) -> np.ndarray:
    """Moves a square by a few random pixels, repeating its edge in the gap. It draws from torch's generator."""
    reach = max(1, round(len(pixels) * _SHIFT))
    rows, columns = np.arange(len(pixels)) + torch.randint(-reach, reach + 1, (2, 1)).numpy()
    return pixels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def squared(image: Image.Image, size: int, fit: str) -> Image.Image:
    """Returns a square of `size`: the image's middle, or all of it stretched. exporting.py must match this."""
    if fit == "crop":
        return ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return image.resize((size, size), Image.Resampling.BILINEAR)


def as_inputs(squares: Sequence[np.ndarray]) -> Tensor:
    """Stacks (size, size, 3) bytes into a (batch, 3, size, size) tensor with values from -1 to 1."""
    return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
