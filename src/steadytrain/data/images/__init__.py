"""Folders of images: finding and checking the files, reading one, and augmenting it."""

from steadytrain.errors import import_extra

import_extra("PIL", "images", "data=image_folder")

from steadytrain.data.images.image_folder import ImageFolder  # noqa: E402

__all__ = ["ImageFolder"]
