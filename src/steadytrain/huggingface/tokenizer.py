"""A pretrained tokenizer in the form that our corpora and tasks take."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.data.text.reading import lines
from steadytrain.data.text.tokenizers import DOCUMENT_END, Level, Tokenizer

_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_LINES_AT_ONCE = 1024


class _Pretrained(Tokenizer):
    """Adapts a transformers tokenizer. It is saved with the model, so `save` writes nothing for the corpus."""

    level: Level = "pretrained"
    unknown = None  # the backend inserts its own unknown token

    def __init__(self, backend: Any) -> None:
        self._backend, self.eos = backend, backend.eos_token_id

    def __len__(self) -> int:
        return len(self._backend)

    def decode(self, ids: Sequence[int]) -> str:
        known = [index for index in ids if index < len(self)]
        return self._backend.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def save(self, path: Path) -> None:
        pass

    def _contents(self) -> None:
        return None


class RunningTextTokenizer(_Pretrained):
    """Reads text as pretraining did: line ends are text, and a document has the model's start and end tokens."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        # Many tokenizers name a start token and never add it, as GPT-2's does.
        self._start = [first for first in backend("a")["input_ids"][:1] if first == backend.bos_token_id]

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        start = self._start  # still owed to the document in hand
        for ids, ends_document in self._pieces(chunks):
            if ids or ends_document:
                yield np.array([*start, *ids, *[self.eos] * ends_document], np.uint32)
                start = self._start if ends_document else []

    def encode(self, text: str) -> tuple[list[int], int]:
        return super().encode(text) if text else (list(self._start), 0)

    def _pieces(self, chunks: Iterable[str]) -> Iterator[tuple[list[int], bool]]:
        """Yields the ids of each stretch of text, and whether a document ends after it."""
        held = ""
        for chunk in chunks:
            *documents, text = (held + chunk).split(DOCUMENT_END)
            for ids in self._ids(documents) if documents else ():
                yield ids, True
            # Cut before a single space, which no token reaches across.
            cut = found.end() if (found := _LAST_SPACE.match(text)) else len(text)
            cut = cut if len(text) >= 2**16 else 0
            text, held = text[:cut], text[cut:]
            yield self._ids([text])[0], False
        yield self._ids([held])[0], False

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._backend(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, with an empty line for each document's end."""
        ends = [at for at, index in enumerate(ids) if index == self.eos]
        bounds = zip([0, *(at + 1 for at in ends)], [*ends, len(ids)], strict=True)
        return "\n\n".join(_Pretrained.decode(self, ids[start:stop]) for start, stop in bounds)


class SentenceTokenizer(_Pretrained):
    """Encodes each line as one input or output, with the model's own special tokens and the end token last."""

    def __init__(self, backend: Any, side: str, prefix: str) -> None:
        super().__init__(backend)
        self._argument, self._prefix = "text" if side == "source" else "text_target", prefix

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        sentences = (self._prefix + line for line in lines(chunks))
        while batch := list(islice(sentences, _LINES_AT_ONCE)):
            for ids in self._backend(**{self._argument: batch}, verbose=False)["input_ids"]:
                yield np.array([*(index for index in ids if index != self.eos), self.eos], np.uint32)
