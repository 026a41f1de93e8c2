"""What all text data shares: a prepared folder of tokenizers and memory-mapped ids."""

import logging
import shutil
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from steadytrain.contracts import Data
from steadytrain.data.cache import cached, entry_for
from steadytrain.data.streams import further_splits
from steadytrain.data.text.token_files import VocabularySettings, id_type
from steadytrain.data.text.tokenizers import Level, Tokenizer
from steadytrain.errors import UsageError
from steadytrain.files import read_json, replacing, sha256, write_json
from steadytrain.values import Count

log = logging.getLogger(__name__)

# Held-out splits up to this size are copied into each run, so that it evaluates without the source.
_KEPT_BYTES = 64 * 2**20
_DEFAULT_SIZES = {"word": 1_000_000, "char": 65_536, "bpe": 8000}
_MIN_SIZES = {"word": 3, "char": 3, "bpe": 258}


@dataclass(kw_only=True)
class Corpus(Data):
    """Text that is tokenised once, into the cache, and read from there."""

    level: Level = "word"
    vocab_size: Count | None = None  # an upper limit
    min_count: Count = 1
    batch_size: Count = 20
    eval_batch_size: Count | None = None
    valid_sets: Mapping[str, Any] | None = (
        None  # further ones, by name: a file, or a list with one for each side
    )

    _FURTHER_FILES: ClassVar[tuple[str, ...]] = ("a text file",)

    @abstractmethod
    def _fingerprints(self) -> dict[str, str]:
        """Finds the source, and returns a checksum for each of its parts."""

    @abstractmethod
    def _build(self, folder: Path, given: Mapping[str, Tokenizer]) -> dict[str, Any]:
        """Writes `<split>*.bin` and `<side>.tokenizer.json`; returns `splits` and `notes` for the log."""

    def _further(self) -> dict[str, list[Path]]:
        """The files of each further validation set, by split."""
        found = {}
        for split, files in further_splits(self.valid_sets).items():
            paths = files if isinstance(files, list) else [files]
            if len(paths) != len(self._FURTHER_FILES) or not all(isinstance(path, str) for path in paths):
                raise UsageError(
                    f"data.valid_sets.{split[6:]} must name {' and '.join(self._FURTHER_FILES)}."
                )
            found[split] = [Path(path).expanduser() for path in paths]
        return found

    def _reading_settings(self) -> list[Any]:
        """The subclass's settings that change what `_build` writes."""
        return []

    @property
    def _vocabulary(self) -> VocabularySettings:
        size = self.vocab_size or _DEFAULT_SIZES[self.level]
        if size < _MIN_SIZES[self.level]:
            raise UsageError(f"data.vocab_size must be at least {_MIN_SIZES[self.level]} by {self.level}.")
        if self.level == "bpe" and self.min_count != 1:
            raise UsageError("data.min_count does not apply to data.level=bpe; set data.vocab_size.")
        return VocabularySettings(self.level, size, self.min_count)

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        further = {
            f"{split}.{side}": path
            for split, paths in self._further().items()
            for side, path in enumerate(paths)
        }
        self._checksums = self._fingerprints() | file_checksums(further)
        given = _load_tokenizers(vocabulary_from) if vocabulary_from else {}
        for tokenizer in given.values():
            if tokenizer.level != self.level:
                raise UsageError(
                    f"data.level is {self.level}, but the saved vocabulary is by {tokenizer.level}."
                )
        key = [self.domain, self._checksums, vars(self._vocabulary), self._reading_settings()]

        def build(folder: Path) -> None:
            write_json(folder / "corpus.json", {"checksums": self._checksums, **self._build(folder, given)})

        # A resumed run's vocabulary is the one that these settings gave, so its entry serves again.
        if vocabulary_from and (saved := _tokenizer_checksums(vocabulary_from)) != _tokenizer_checksums(
            entry_for(key)
        ):
            key.append(saved)
        self._open(cached(key, build))
        for note in self._contents["notes"]:
            log.info("Data: %s", note)

    def _open(self, folder: Path) -> None:
        self._folder = folder
        self._contents = read_json(folder / "corpus.json")
        self._checksums = self._contents["checksums"]
        self.splits = self._contents["splits"]
        self._tokenizers = _load_tokenizers(folder)

    def _ids(self, name: str, side: str) -> np.ndarray:
        path, dtype = self._folder / f"{name}.bin", id_type(self._tokenizers[side])
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)

    def checksums(self) -> dict[str, str]:
        return self._checksums

    def save(self, folder: Path) -> None:
        kept = [self._folder / "corpus.json", *self._folder.glob("*.tokenizer.json")]
        for split in set(self.splits) - {"train"}:
            paths = list(self._folder.glob(f"{split}.*"))
            if sum(path.stat().st_size for path in paths) <= _KEPT_BYTES:
                kept += paths
        for path in kept:
            with replacing(folder / path.name) as temporary:
                shutil.copyfile(path, temporary)

    def restore(self, folder: Path) -> None:
        self._open(folder)

    def is_restored(self, split: str) -> bool:
        return any(self._folder.glob(f"{split}.*"))

    def _token_note(self, folder: Path, name: str, tokenizer: Tokenizer, lacking: int) -> str:
        count = (folder / f"{name}.bin").stat().st_size // id_type(tokenizer).itemsize
        fate = "dropped" if tokenizer.unknown is None else "mapped to unknown"
        return f"{name} has {count:,} tokens" + (
            f"; {lacking:,} not in the vocabulary were {fate}" if lacking else ""
        )


def _load_tokenizers(folder: Path) -> dict[str, Tokenizer]:
    return {path.name.split(".")[0]: Tokenizer.load(path) for path in folder.glob("*.tokenizer.json")}


def _tokenizer_checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in folder.glob("*.tokenizer.json")}


def file_checksums(files: Mapping[str, Path]) -> dict[str, str]:
    try:
        return {name: sha256(path) for name, path in files.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
