"""One image file, as upright RGB, and what is done to it on its way to the model."""

import math
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from steadytrain.errors import UsageError
from steadytrain.limits import LimitError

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
# Pillow would hand some others to a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_SMALLEST_CROP = 0.7  # of the area


def read_image(path: Path, least_side: int | None = None) -> Image.Image:
    """With `least_side`, a much larger image is shrunk on the way, but not below that."""
    too_large = LimitError(path, f"it has more than {MOST_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_known_formats()) as file:
            if file.width * file.height > MOST_PIXELS:
                raise too_large
            if least_side:
                file.draft("RGB", (least_side, least_side))
            image = _as_rgb(ImageOps.exif_transpose(file))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(f"{path} cannot be read ({cause}). Mend or remove it.") from error
    return image.reduce(max(1, min(image.size) // least_side)) if least_side else image


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16 bits at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        if values.min() < 0 or values.max() > (65535 if image.mode.startswith("I") else 255):
            raise ValueError(f"its values, from {values.min():g} to {values.max():g}, are on no known scale")
        white = 65535 if image.mode.startswith("I") else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def augmented(image: Image.Image, kinds: Collection[str]) -> Image.Image:
    """It draws from torch's generator, which the stream seeds for each sample."""
    area, stretch, left, top, flip = torch.rand(5).tolist()
    if "crop" in kinds:
        area, stretch = 1 - area * (1 - _SMALLEST_CROP), (4 / 3) ** (stretch - 0.5)
        width = max(1, round(image.width * min(1, math.sqrt(area * stretch))))
        height = max(1, round(image.height * min(1, math.sqrt(area / stretch))))
        x, y = int(left * (image.width - width + 1)), int(top * (image.height - height + 1))
        image = image.crop((x, y, x + width, y + height))
    return ImageOps.mirror(image) if "flip" in kinds and flip < 0.5 else image


def square_tensor(image: Image.Image, size: int) -> Tensor:
    """Its middle, as (3, size, size) values from -1 to 1."""
    pixels = np.array(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 127.5 - 1
