"""`data=image_folder`: the settings, the classes and the splits."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from steadytrain import contracts
from steadytrain.contracts import Baseline, BatchStream, Data, Shard
from steadytrain.contracts.settings import USUAL_HELD_OUT_SHARE, Count, Natural, Rule
from steadytrain.data.baselines import baseline_of
from steadytrain.data.cut import Rows, Source
from steadytrain.data.images.exporting import intake_of
from steadytrain.data.images.finding import check_images, find_images, images_under, in_natural_order, warn_of
from steadytrain.data.images.pictures import (
    ENDINGS,
    WHITE,
    as_inputs,
    augmented,
    read_image,
    shifted,
    squared,
)
from steadytrain.data.labels import classes_to_use
from steadytrain.data.locating import existing
from steadytrain.data.map_stream import Fetcher, MapStream
from steadytrain.data.predicting import Intake, Unlabelled
from steadytrain.data.row_keys import keys_of
from steadytrain.data.showing import THUMBNAIL
from steadytrain.data.splitting import Splitting, times_of_texts
from steadytrain.data.streams import HELD_OUT_SEED, Order
from steadytrain.errors import UsageError, suggest
from steadytrain.files.io import read_json, write_json
from steadytrain.files.limits import IMAGE_SIDE
from steadytrain.hardware.randomness import derive_seed

log = logging.getLogger(__name__)

_Side = Annotated[Count, Rule(lambda side: side <= IMAGE_SIDE, f"at most {IMAGE_SIDE:,}")]
_Augmentation = Literal["shift", "crop", "flip"]
_LARGEST_BATCH = 128
_REMEMBERED_BYTES = 2**28  # of decoded images, for each split and worker


@dataclass
class _Images:
    """A split's files as a dataset. Decoding is the slow part, so images stay in memory up to `_REMEMBERED_BYTES`."""

    paths: Sequence[Path]
    labels: np.ndarray
    read: Callable[[Path], Image.Image]
    square: Callable[[Image.Image], Image.Image]
    augment: Collection[str] = ()
    _remembered: dict[int, Image.Image] = field(default_factory=dict)
    _bytes: int = 0

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if (image := self._remembered.get(index)) is None:
            image = self.read(self.paths[index])
            if self._bytes < _REMEMBERED_BYTES:
                self._remembered[index], self._bytes = image, self._bytes + 4 * image.width * image.height
        if "crop" in self.augment or "flip" in self.augment:
            image = augmented(image, self.augment)
        pixels = np.asarray(self.square(image))
        return shifted(pixels) if "shift" in self.augment else pixels, int(self.labels[index])


@dataclass(kw_only=True)
class ImageFolder(Splitting, Data):
    """Data from a folder with a subfolder of images for each class. conf/data/image_folder.yaml has the settings."""

    path: str | None = None
    size: _Side | None = None
    fit: Literal["stretch", "crop"] = "crop"
    augment: bool | _Augmentation | Sequence[_Augmentation] | None = ("crop",)
    batch_size: Count | None = 32
    eval_batch_size: Count | None = None
    num_workers: Natural = 0
    pretrained: Any = None  # src/train.py passes it for model=hf

    domain = "samples"

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        if self.sampler not in (None, "balanced"):
            raise UsageError("Images have no weights, so data.sampler can only be balanced.")
        self._root = existing(self.path, "a folder with one subfolder of images for each class")
        found = find_images(self._root)
        self._paths = {split: [path for paths in found[split].values() for path in paths] for split in found}
        self._checksums, usual_side, contents, white = check_images(self._root, self._paths)
        saved = vocabulary_from and vocabulary_from / "images.json"
        before: Any = read_json(saved) if saved and saved.exists() else {"classes": [], "size": usual_side}
        # Weights keep the scale that they were trained on, unless new pictures are too bright for it.
        self._white = max(
            white, before.get("white", 0 if self.is_new_run or not before["classes"] else WHITE)
        )
        self._classes = classes_to_use(sorted(found["train"], key=in_natural_order), before["classes"])
        if self.pretrained:
            self._classes = self.pretrained.in_its_order(self._classes)
        if len(self._classes) < 2:
            raise UsageError(
                f"{self._root} has only the class '{self._classes[0]}'. Give the folder that holds the classes."
            )
        self._labels = {split: self._labels_of(classes) for split, classes in found.items()}
        self._set_size(self.size or (None if self.pretrained else before["size"]))
        source = Source(
            len(contents),
            lambda: self._labels["train"],
            partial(self._rows_to_cut, contents),
            held_out_in=_listed_in,
        )
        self._rows = self._cut(source, "valid" in found, USUAL_HELD_OUT_SHARE)
        self.splits = list({**self._rows, **found})
        log.info(
            "Data: %d classes, at %d pixels: %s",
            len(self._classes),
            self._size,
            ", ".join(self._classes[:30]),
        )
        for split in self.splits:
            log.info(
                "Data: %s has %s images", split, f"{len(self._rows.get(split, self._paths.get(split, ()))):,}"
            )

    def _rows_to_cut(self, contents: list[str]) -> Rows:
        names = [path.relative_to(self._root).as_posix() for path in self._paths["train"]]
        rows = Rows(keys_of(contents), self._labels["train"], aliases=[keys_of(names)])
        if self.group:
            rows.groups = keys_of(part.casefold() for part in _parts_of(names, self.group, "data.group"))
        if self.time:
            rows.times = times_of_texts(_parts_of(names, self.time, "data.time"), names.__getitem__)
        return rows

    def _labels_of(self, classes: Mapping[str, list[Path]]) -> np.ndarray:
        exact = {name: at for at, name in enumerate(self._classes)}
        known = {name.casefold(): at for name, at in exact.items()}
        labels = []
        for name, paths in classes.items():
            if name.casefold() not in known:
                raise UsageError(
                    f"{paths[0]} is of the class '{name}', which has no training images. {suggest(name, exact)}"
                )
            labels += [exact.get(name, known[name.casefold()])] * len(paths)
        return np.array(labels)

    def _set_size(self, size: Any) -> None:
        self._size: int = self.pretrained.use_image_size(size) if self.pretrained else size
        if self.pretrained and self.fit == "stretch":
            self.pretrained.keep_whole_images(self._size)

    def _read(self, path: Path) -> Image.Image:
        """Decodes an image. With `fit=stretch` it is decoded in full, so that an export gives the same pixels."""
        if self.fit == "crop":
            return read_image(path, 2 * self._size, self._white)
        return self._square(read_image(path, white=self._white))

    def _square(self, image: Image.Image) -> Image.Image:
        """Resizes an image to a square, unless a pretrained model's processor is to crop it."""
        return image if self.pretrained and self.fit == "crop" else squared(image, self._size, self.fit)

    def _as_inputs(self, pictures: Sequence[np.ndarray]) -> Tensor:
        if self.pretrained:
            return torch.stack([self.pretrained.pixel_values(Image.fromarray(pixels)) for pixels in pictures])
        return as_inputs(pictures)

    def _collate(self, samples: list[tuple[np.ndarray, int]]) -> list[Tensor]:
        pictures, labels = zip(*samples, strict=True)
        return [self._as_inputs(pictures), torch.tensor(labels)]

    def facts(self) -> dict[str, Any]:
        facts = {
            "output_size": len(self._classes),
            "class_names": self._classes,
            "input_size": 3 * self._size**2,
        }
        return facts | ({"auto_class": "AutoModelForImageClassification"} if self.pretrained else {})

    def _labels_in(self, split: str) -> np.ndarray:
        return self._labels["train"][self._rows[split]] if split in self._rows else self._labels[split]

    def usual_epochs(self) -> int:
        """Returns from 5 to 40 epochs: more for fewer images, which need more passes to get enough steps."""
        return round(np.clip(10 * (48_000 / len(self._labels_in("train"))) ** (1 / 3), 5, 40))

    def baseline(self, split: str) -> Baseline:
        return baseline_of(self._labels_in("train"), self._labels_in(split), self.facts())

    @property
    def _scoring_batch_size(self) -> int:
        return self.eval_batch_size or self.batch_size or _LARGEST_BATCH

    def checksums(self) -> dict[str, str]:
        return self._checksums

    def plain_samples(self, split: str) -> Iterator[tuple[str, bytes]]:
        paths, rows = self._paths["train" if split in self._rows else split], self._rows.get(split)
        chosen = paths if rows is None else [paths[row] for row in rows]
        return ((str(path.relative_to(self._root)), path.read_bytes()) for path in chosen)

    def show(self, split: str, samples: Sequence[int]) -> list[dict[str, str | contracts.Image]]:
        shown: list[dict[str, str | contracts.Image]] = []
        for path in (self._paths["train" if split in self._rows else split][sample] for sample in samples):
            image = read_image(path, THUMBNAIL, self._white)
            image.thumbnail((THUMBNAIL, THUMBNAIL))
            shown.append({"image": contracts.Image(image), "file": str(path.relative_to(self._root))})
        return shown

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        source, rows = "train" if split in self._rows else split, self._rows.get(split)
        paths, labels = self._paths[source], self._labels[source]
        images, seed = _Images(paths, labels, self._read, self._square), derive_seed(seed, split)
        order, size = Order(len(paths), rows, HELD_OUT_SEED), self._scoring_batch_size
        if split == "train":
            kinds = ("crop", "flip") if self.augment is True else self.augment or ()
            images.augment = [kinds] if isinstance(kinds, str) else kinds
            order = self._training_order(len(paths), rows, lambda: labels, None, seed)
            size = self.batch_size or int(np.clip(len(order) // 64, 16, _LARGEST_BATCH))
        return MapStream(
            Fetcher(images, self._collate, seed, shard, split), order, size, False, self.num_workers
        )

    def save(self, folder: Path) -> None:
        super().save(folder)
        if "valid" in self._rows:
            names = (str(self._paths["train"][row].relative_to(self._root)) for row in self._rows["valid"])
            write_json(folder / "valid.json", list(names))
        write_json(
            folder / "images.json",
            {"classes": self._classes, "size": self._size, "white": self._white, "splits": self.splits},
        )

    def restore(self, folder: Path) -> None:
        saved = read_json(folder / "images.json")
        self._classes, self.splits, self._paths = saved["classes"], saved["splits"], {}
        self._white = saved.get("white", WHITE)
        self._set_size(saved["size"])

    def is_restored(self, split: str) -> bool:
        return bool(self._paths)

    def would_read(self, path: Path) -> bool:
        """Returns whether a file at this path would be taken for one of the folder's images."""
        return path.suffix.lower() in ENDINGS and path.resolve().is_relative_to(
            Path(str(self.path)).resolve()
        )

    def unlabelled(self, path: Path, flags: Mapping[str, Any]) -> Iterator[Unlabelled]:
        """Yields batches of the images in a folder, or of one image, with their file names."""
        if flags:
            raise UsageError(f"--{min(flags).replace('_', '-')} is for tables, not images.")
        others: list[Path] = []
        root, paths = (path, images_under(path, others)) if path.is_dir() else (path.parent, [path])
        warn_of(others)
        if not paths:
            raise UsageError(f"{path} has no images.")
        size = self._scoring_batch_size
        for start in range(0, len(paths), size):
            files = paths[start : start + size]
            images = self._as_inputs([np.asarray(self._square(self._read(file))) for file in files])
            yield Unlabelled(images, {"file": [str(file.relative_to(root)) for file in files]})

    def intake(self) -> Intake:
        """Returns the resizing and scaling that an export puts in front of the model."""
        if self.pretrained and self.fit == "crop":
            raise UsageError(
                "This run's images are cropped by the model's own processor. Export it with --format hf."
            )
        return intake_of(
            self._size, self.fit, self._white, lambda image: np.asarray(self._square(image)), self._as_inputs
        )


def _parts_of(names: Sequence[str], pattern: str, setting: str) -> list[str]:
    """Returns what a pattern, or its first group, matches in each file's name, or path if it has a slash."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"{setting}: '{pattern}' is not a regular expression: {error}.") from error
    parts = []
    for name in names:
        match = search(name if "/" in pattern else name.rpartition("/")[2])
        if not (part := match and match[min(1, match.re.groups)]):
            raise UsageError(
                f"{setting}: the regular expression '{pattern}' matches nothing in {name}. "
                f"For the part of the name before the first underscore, write \"{setting}='^[^_]+'\"."
            )
        parts.append(part)
    return parts


def _listed_in(folder: Path) -> np.ndarray | None:
    return keys_of(read_json(folder / "valid.json")) if (folder / "valid.json").exists() else None
