"""Where a pretrained model comes from, and what the data needs of it: its tokenizer or its image processor."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from steadytrain.errors import UsageError, import_extra
from steadytrain.files.io import read_json, sync, write_json, writing

log = logging.getLogger(__name__)

_FACTS = "source.json"
_PREPROCESSING = {"tokenizer": "tokenizer_config.json", "image_processor": "preprocessor_config.json"}
_UNCUT_LENGTH = "uncut_max_length"  # in an exported tokenizer's config: what it read before `cut_texts_at`


def transformers() -> Any:
    """Imports and returns transformers, or says which extra to install."""
    return import_extra("transformers", "hf", "model=hf")


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' progress bars and reports. What matters in them goes to the run's log instead."""
    library_logging = transformers().utils.logging
    level, had_bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    clients = {client: client.level for client in map(logging.getLogger, ("httpx", "httpx2"))}
    for client in clients:  # it would log each request
        client.setLevel(logging.WARNING)
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(level)
        for client, client_level in clients.items():
            client.setLevel(client_level)
        if had_bars:
            library_logging.enable_progress_bar()


class Source:
    """Loads a pretrained model's parts from the Hub, from a folder, or from a run's own copy.

    A run copies all but the weights, which are in its checkpoints. So it never needs the Hub again.
    """

    def __init__(self, name: str | None, revision: str | None, saved: Path | None, classifies: bool) -> None:
        """`saved` is the data folder of a run that has weights. `classifies` says that its task needs such a head."""
        if not name:
            raise UsageError("model.name is missing: give a model on the Hugging Face Hub, or a folder.")
        self.classifies = classifies
        self.is_saved = saved is not None and (saved / "pretrained" / _FACTS).exists()
        self.configs: list[Any] = []  # of the model that was built
        self.changed_image_size: int | None = None
        if saved and self.is_saved:
            self.facts: dict[str, Any] = read_json(saved / "pretrained" / _FACTS)
            self._place, self._revision = str(saved / "pretrained"), None
            return
        folder = Path(name).expanduser()
        if folder.is_dir() and revision:
            raise UsageError("model.revision is for a model on the Hub, and model.name is a folder.")
        if (folder / "adapter_config.json").exists():
            raise UsageError(
                f"model.name: {folder} holds an adapter. Give a whole model, as `export --merge` writes."
            )
        self._place, self._revision = str(folder.absolute()) if folder.is_dir() else name, revision
        if not folder.is_dir():
            with self._naming_faults("config", ", which is no folder here, from the Hub"):
                cached = transformers().utils.cached_file(name, "config.json", revision=revision)
            self._revision = Path(cached).parent.name  # the cache names that folder for its commit
        self.facts = {"name": self._place, "revision": self._revision}

    @contextmanager
    def _naming_faults(self, what: str, where: str = "") -> Iterator[None]:
        try:
            with quietly():
                yield
        except (OSError, ValueError, ImportError) as error:
            told = " ".join(str(error).split())[:400]
            raise UsageError(
                f"model.name: cannot load the {what} of '{self._place}'{where}: {told}"
            ) from error

    def load(self, kind: Any, what: str, **arguments: Any) -> Any:
        """Returns `kind.from_pretrained` of this source, with remote code off. `what` names the part in an error."""
        with self._naming_faults(what):
            return kind.from_pretrained(
                self._place, revision=self._revision, trust_remote_code=False, **arguments
            )

    def has_file(self, name: str) -> bool:
        """Returns whether the source is a local folder that has this file."""
        return Path(self._place, name).exists()

    def uses(self, part: str) -> bool:
        """Returns whether the run's data takes the model's "tokenizer", or its "image_processor"."""
        # A cached property is among the attributes only once the data has asked for it.
        return part in vars(self) or (self.is_saved and self.has_file(_PREPROCESSING[part]))

    @cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        return self.load(transformers().AutoConfig, "config")

    def in_its_order(self, classes: list[str]) -> list[str]:
        """Returns the classes in the order of the model's outputs if its head has just these, or else unchanged."""
        places = {str(name).casefold(): at for at, name in self.config.id2label.items()}
        if sorted(places) != sorted(name.casefold() for name in classes):
            return classes
        return sorted(classes, key=lambda name: places[name.casefold()])

    # Text

    @cached_property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer. If it has no padding token, it pads with the end token."""
        tokenizer = self.load(transformers().AutoTokenizer, "tokenizer")
        # Where there are no files, transformers makes one up of the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise UsageError(f"model.name: '{self._place}' has no tokenizer. Save one beside the model.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.model_max_length = tokenizer.init_kwargs.get(_UNCUT_LENGTH, tokenizer.model_max_length)
        return tokenizer

    def tokenizer_for(self, side: str, prefix: str = "") -> Any:
        """Returns the tokenizer for a corpus. `side` is "text" for running text, or else "source" or "target"."""
        from steadytrain.huggingface.tokenizer import RunningTextTokenizer, SentenceTokenizer

        if self.tokenizer.eos_token_id is None:
            raise UsageError(
                f"'{self.facts['name']}' does not write text: its tokenizer has no end token. It can classify a table's."
            )
        if side == "text":
            return RunningTextTokenizer(self.tokenizer)
        return SentenceTokenizer(self.tokenizer, side, prefix)

    def stop_tokens(self) -> list[int]:
        """Returns the ids at which the model, as it was published, stops writing."""
        ends = getattr(self.config, "eos_token_id", None)
        with suppress(UsageError):  # Many models have no such file.
            ends = self.load(transformers().GenerationConfig, "generation config").eos_token_id
        return [] if ends is None else np.atleast_1d(ends).tolist()

    def tokenizer_checksum(self) -> str:
        """Returns a checksum of the tokenizer's class, start and end tokens, and rules."""
        tokenizer = self.tokenizer
        if tokenizer.is_fast:
            rules = tokenizer.backend_tokenizer.to_str()
        else:
            rules = sorted(tokenizer.get_vocab().items())
        described = ascii([type(tokenizer).__name__, tokenizer.bos_token_id, tokenizer.eos_token_id, rules])
        return hashlib.sha256(described.encode()).hexdigest()

    def fitting_length(self, asked: int | None, key: str, usual: int = 512) -> int:
        """Returns the length in tokens that was asked for, or else `usual` cut to what the model can read.

        It refuses a length that is too long for the model, and blames the setting `key`.
        """
        positions = getattr(self.config, "max_position_embeddings", None)
        most = min(positions, self.tokenizer.model_max_length) if positions else None
        if asked and most and asked > most:
            raise UsageError(f"{key} is {asked}, and the model reads at most {most} tokens.")
        return asked or min(usual, most or usual)

    def cut_texts_at(self, length: int) -> None:
        """Makes the tokenizer cut and pad as a table's batches do, so that its export agrees with `predict`."""
        tokenizer = self.tokenizer
        tokenizer.init_kwargs |= {_UNCUT_LENGTH: tokenizer.model_max_length, "padding_side": "right"}
        tokenizer.model_max_length, tokenizer.padding_side = length, "right"

    # Images

    @cached_property
    def image_processor(self) -> Any:
        """The model's transformers image processor."""
        return self.load(transformers().AutoImageProcessor, "image processor")

    def use_image_size(self, size: int | None) -> int:
        """Sets the side of the images that the model gets, and returns it. None means the model's own."""
        processor = self.image_processor
        names = ["size", "crop_size"] if getattr(processor, "do_center_crop", False) else ["size"]
        sides = {
            name: {key: side for key, side in dict(getattr(processor, name)).items() if side}
            for name in names
        }
        own = min(sides[names[-1]].values())
        if size not in (None, own):
            self.changed_image_size = size
            for name, values in sides.items():
                scaled = {key: round(side * size / own) for key, side in values.items()}
                setattr(processor, name, type(getattr(processor, name))(**scaled))
        return size or own

    def keep_whole_images(self, size: int) -> None:
        """Replaces the processor, which may crop, with one that stretches, if both treat colours alike.

        The run and its export then keep the new processor.
        """
        kept = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        settings = {name: getattr(self.image_processor, name, None) for name in kept}
        stretching = transformers().ViTImageProcessorPil(size={"height": size, "width": size}, **settings)
        colour = np.full((size + 4, size + 4, 3), (40, 120, 230), np.uint8)
        ours, theirs = stretching(colour, return_tensors="pt")["pixel_values"][0], self.pixel_values(colour)
        if ours.shape == theirs.shape and ours.allclose(theirs, atol=1e-5):
            self.image_processor = stretching

    def pixel_values(self, image: Any) -> Tensor:
        """Returns one image as the model takes it, (channels, height, width)."""
        return self.image_processor(image, return_tensors="pt")["pixel_values"][0]

    # In a folder

    def save_preprocessing(self, folder: Path) -> None:
        """Writes the tokenizer or the image processor, whichever the run uses, into the folder."""
        for name in filter(self.uses, _PREPROCESSING):
            getattr(self, name).save_pretrained(folder)

    def save(self, data_folder: Path) -> None:
        """Writes all of the model but its weights to pretrained/ in the run's data folder."""
        with writing(folder := data_folder / "pretrained"), quietly():
            self.save_preprocessing(folder)
            for config in self.configs:
                config.save_pretrained(folder)
            for path in folder.iterdir():
                sync(path)
        write_json(folder / _FACTS, self.facts)  # last, since this file marks the copy as complete
