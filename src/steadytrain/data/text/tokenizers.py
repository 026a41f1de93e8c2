"""Text to token ids and back: by word, by character, or by byte-pair encoding."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from steadytrain.errors import import_extra
from steadytrain.files.io import read_json, write_json

Level = Literal["word", "char", "bpe", "pretrained"]
UNKNOWN = "<unk>"
NO_ID = 2**32 - 1  # stands for what the vocabulary lacks, until the caller has counted it
MAX_WORD_LENGTH = 1000
# The end of a line, as a word. The reader refuses NUL, so no text can spell it, not even "<eos>".
_LINE_END = "\0"
DOCUMENT_END = "\0"  # for a pretrained tokenizer, to which a line's end is only a character
_BPE_PIECE = re.compile(r"\n|[^\S\n]?\S{1,1000}|[^\S\n]")


class Tokenizer(ABC):
    """Turns text into ids and back, and is saved as JSON."""

    level: Level
    eos: int  # ends every line
    unknown: int | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields arrays of ids that do not depend on where the text was cut into chunks. They may hold `NO_ID`."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text that the ids stand for."""

    @abstractmethod
    def _contents(self) -> Any: ...

    def settle(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """Makes each `NO_ID` unknown, or drops it if there is no such token. Also returns how many there were."""
        lacking = ids == NO_ID
        settled = ids[~lacking] if self.unknown is None else np.where(lacking, self.unknown, ids)
        return settled, int(lacking.sum())

    def encode(self, text: str) -> tuple[list[int], int]:
        """Returns a text's ids, and how many of its tokens the vocabulary lacks."""
        ids, lacking = self.settle(np.concatenate([np.empty(0, np.uint32), *self.encode_chunks([text])]))
        return ids.tolist(), lacking

    def save(self, path: Path) -> None:
        """Writes the tokenizer as a JSON file."""
        write_json(path, {"level": self.level, "contents": self._contents()})

    @staticmethod
    def load(path: Path) -> "Tokenizer":
        """Returns the word, character or byte-pair tokenizer that `save` wrote to a file."""
        saved = read_json(path, most=2**31)  # a vocabulary is as large as the user has asked for
        if saved["level"] == "bpe":
            return BytePairs(_library().Tokenizer.from_str(saved["contents"]))
        return Vocabulary(saved["level"], saved["contents"])


class _Ids(dict[str, int]):
    """Gives each new token the next id, while there is room."""

    room = 0  # the size up to which new tokens are added

    def __missing__(self, token: str) -> int:
        if len(self) >= self.room or len(token) > MAX_WORD_LENGTH:
            return NO_ID
        self[token] = len(self)
        return len(self) - 1


class Vocabulary(Tokenizer):
    """A tokenizer by word or by character. It adds the new tokens that it meets, until it has `room` of them."""

    def __init__(self, level: Level, tokens: Sequence[str] | None = None, room: int = 0) -> None:
        self.level = level
        line_end = _LINE_END if level == "word" else "\n"
        self._ids = _Ids((token, index) for index, token in enumerate(tokens or (line_end, UNKNOWN)))
        self._ids.room = room
        self._tokens: list[str] = []
        self.eos = self._ids[line_end]
        self.unknown = self._ids.get(UNKNOWN)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def tokens(self) -> list[str]:
        """The tokens, in the order of their ids."""
        if len(self._tokens) != len(self._ids):
            self._tokens = list(self._ids)
        return self._tokens

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        for tokens in _words(chunks) if self.level == "word" else chunks:
            yield np.fromiter(map(self._ids.__getitem__, tokens), np.uint32, len(tokens))

    def decode(self, ids: Sequence[int]) -> str:
        known = self.tokens
        tokens = [known[index] for index in ids]
        if self.level == "char":
            return "".join(tokens)
        return "\n".join(line.strip(" ") for line in " ".join(tokens).split(_LINE_END))

    def _contents(self) -> list[str]:
        return self.tokens


def _words(chunks: Iterable[str]) -> Iterator[list[str]]:
    begun = ""
    for chunk in chunks:
        text = begun + chunk
        words = text.replace("\n", f" {_LINE_END} ").split()
        # Only the start of an overlong word is kept: it is unknown whatever follows.
        begun = words.pop()[: MAX_WORD_LENGTH + 1] if words and not text[-1].isspace() else ""
        yield words
    if begun:
        yield [begun]


def _library() -> Any:
    return import_extra("tokenizers", "text", "data.level=bpe")


class BytePairs(Tokenizer):
    """Byte-level BPE from Hugging Face tokenizers. Our two control ids lie outside its vocabulary."""

    level: Level = "bpe"
    eos, unknown = 0, 1
    _OFFSET = 2

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @classmethod
    def train(cls, chunks: Iterable[str], size: int) -> "BytePairs":
        """Learns a vocabulary of at most `size` tokens, including the two control tokens, from the text."""
        library = _library()
        backend = library.Tokenizer(library.models.BPE())
        backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size - cls._OFFSET,
            initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        pieces = (piece for words in _pieces(chunks) for piece in words if piece not in ("\n", f" {UNKNOWN}"))
        backend.train_from_iterator(pieces, trainer)
        return cls(backend)

    def __len__(self) -> int:
        return self._backend.get_vocab_size() + self._OFFSET

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        for pieces in _pieces(chunks):
            distinct = list(set(pieces))
            known = {
                piece: [index + self._OFFSET for index in encoding.ids]
                for piece, encoding in zip(distinct, self._backend.encode_batch(distinct), strict=True)
            }
            known.update({"\n": [self.eos], f" {UNKNOWN}": [self.unknown]})
            yield np.array([index for piece in pieces for index in known[piece]], np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        run: list[int] = []
        for index in ids:
            if index < self._OFFSET:
                parts += [self._backend.decode(run), "\n" if index == self.eos else f" {UNKNOWN}"]
                run = []
            else:
                run.append(index - self._OFFSET)
        text = "".join([*parts, self._backend.decode(run)])
        return "\n".join(line.removeprefix(" ") for line in text.split("\n"))

    def _contents(self) -> str:
        return self._backend.to_str()


def _pieces(chunks: Iterable[str]) -> Iterator[list[str]]:
    """Yields lists of words with their leading space. A line's first word gets one too, to be spelt like the rest."""
    begun, line_begins = "", True
    for chunk in filter(None, chunks):
        text = (" " if line_begins else "") + chunk
        line_begins = text.endswith("\n")
        text = text.replace("\n", "\n ")
        pieces = _BPE_PIECE.findall(begun + (text[:-1] if line_begins else text))
        begun = pieces.pop()
        yield pieces
    if begun:
        yield [begun]
