"""What all text data shares: a prepared folder of tokenizers and memory-mapped ids."""

import logging
import re
import shutil
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from steadytrain.contracts import Data
from steadytrain.contracts.settings import Count
from steadytrain.data.cache import cached, entry_for
from steadytrain.data.locating import file_checksums
from steadytrain.data.streams import further_splits
from steadytrain.data.text.token_files import VocabularySettings, id_type
from steadytrain.data.text.tokenizers import Level, Tokenizer, Vocabulary
from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, replacing, sha256, write_json

log = logging.getLogger(__name__)

# Held-out splits up to this size are copied into each run, so that it evaluates without the source.
_KEPT_BYTES = 64 * 2**20
_DEFAULT_SIZES = {"word": 1_000_000, "char": 65_536, "bpe": 8000}
# Thai, Lao, Burmese, Khmer, kana and Chinese characters
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_MIN_SIZES = {"word": 3, "char": 3, "bpe": 258}


@dataclass(kw_only=True)
class Corpus(Data):
    """The base class of text data, which is tokenised once, into the cache, and read from there."""

    level: Level = "word"
    vocab_size: Count | None = None  # an upper limit
    min_count: Count = 1
    batch_size: Count = 20
    eval_batch_size: Count | None = None
    # Further validation sets, by name: a file, or a list with one for each side.
    valid_sets: Mapping[str, Any] | None = None

    pretrained: Any = None  # src/train.py passes it for model=hf, which brings its tokenizer

    reads_subfolders = False
    _SIDES: ClassVar[tuple[str, ...]] = ("text",)
    _FURTHER_FILES: ClassVar[tuple[str, ...]] = ("a text file",)

    @abstractmethod
    def _fingerprints(self) -> dict[str, str]:
        """Finds the source, and returns a checksum for each of its parts."""

    @abstractmethod
    def _build(self, folder: Path, given: Mapping[str, Tokenizer]) -> dict[str, Any]:
        """Writes `<split>*.bin` and `<side>.tokenizer.json`; returns `splits` and `notes` for the log."""

    def _further(self) -> dict[str, list[Path]]:
        """Returns the files of each further validation set, by split."""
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
        """Returns the subclass's settings that change what `_build` writes. They are part of the cache's key."""
        return []

    @property
    def _vocabulary(self) -> VocabularySettings:
        if (self.level == "pretrained") != bool(self.pretrained):
            raise UsageError(
                "data.level=pretrained and model=hf go together: the model brings its tokenizer."
            )
        if self.pretrained:
            if self.vocab_size or self.min_count != 1:
                raise UsageError("data.vocab_size and data.min_count do not apply to a pretrained tokenizer.")
            return VocabularySettings(self.level, 0, 1)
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
        settings, vocabulary_from = self._vocabulary, None if self.pretrained else vocabulary_from
        given = self._tokenizers_in(vocabulary_from)
        for tokenizer in given.values():
            if tokenizer.level != self.level:
                raise UsageError(
                    f"data.level is {self.level}, but the saved vocabulary is by {tokenizer.level}."
                )
        key = [self.domain, self._checksums, vars(settings), self._reading_settings()]
        key += [self.pretrained.tokenizer_checksum()] if self.pretrained else []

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
        if any(map(_takes_sentences_for_words, self._tokenizers.values())):
            log.warning(
                "Data: this text has no spaces between its words, so each sentence counts as one. Use data.level=char."
            )

    def _tokenizers_in(self, folder: Path | None) -> dict[str, Tokenizer]:
        if self.pretrained:
            return {side: self.pretrained.tokenizer_for(side) for side in self._SIDES}
        paths = folder.glob("*.tokenizer.json") if folder else ()
        return {path.name.split(".")[0]: Tokenizer.load(path) for path in paths}

    def _open(self, folder: Path) -> None:
        self._folder = folder
        self._contents = read_json(folder / "corpus.json")
        self._checksums = self._contents["checksums"]
        self.splits = self._contents["splits"]
        self._tokenizers = self._tokenizers_in(folder)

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


def _takes_sentences_for_words(tokenizer: Tokenizer) -> bool:
    words = tokenizer.tokens[:1000] if isinstance(tokenizer, Vocabulary) and tokenizer.level == "word" else []
    return 3 * sum(len(_UNSPACED.findall(word)) > 5 for word in words) > len(words)


def _tokenizer_checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in folder.glob("*.tokenizer.json")}
