"""Streams text into files of token ids, with the vocabulary taken from the training text alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steadytrain.data.text.tokenizers import NO_ID, BytePairs, Level, Tokenizer, Vocabulary

# A text that can be read more than once.
Source = Callable[[], Iterable[str]]

# Distinct words that are counted; later ones are unknown. It bounds the memory that preparing takes.
MAX_DISTINCT = 1_500_000
TRAIN_SHARE = 0.9
_BLOCK = 2**22


@dataclass(frozen=True)
class VocabularySettings:
    """The settings that decide a vocabulary, besides the text."""

    level: Level
    size: int
    min_count: int


def id_type(tokenizer: Tokenizer) -> np.dtype:
    """Returns the type of the ids in a `.bin` file: little-endian, of 16 bits if the vocabulary fits, or else 32."""
    return np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")


def tokenise(
    sources: Mapping[str, Source],
    train: Sequence[str],
    settings: VocabularySettings,
    folder: Path,
    tokenizer: Tokenizer | None = None,
    carve: bool = False,
) -> tuple[Tokenizer, dict[str, int]]:
    """Writes `<name>.bin` for each source. Returns the tokenizer and how many tokens of each it lacked.

    `train` names the sources that the vocabulary comes from. With `carve`, the last tenth of "train"
    becomes "valid".
    """
    if settings.level == "bpe":
        if carve:
            sources, carve = {**sources, **_carve_text(sources["train"])}, False
        texts = (chunk for name in train for chunk in sources[name]())
        tokenizer = tokenizer or BytePairs.train(texts, settings.size)
    reader = tokenizer or Vocabulary(settings.level, room=MAX_DISTINCT)
    spans = {}
    # The training text goes first, so that held-out words cannot use up `MAX_DISTINCT` before it.
    for name in sorted(sources, key=lambda name: name not in train):
        raw = folder / f"{name}.raw"
        with raw.open("wb") as file:
            for ids in reader.encode_chunks(sources[name]()):
                file.write(ids.tobytes())
        spans[name] = _Span(raw, 0, raw.stat().st_size // 4)
    if carve:
        raw, total = spans["train"].path, spans["train"].stop
        cut = int(total * TRAIN_SHARE)
        spans |= {"train": _Span(raw, 0, cut), "valid": _Span(raw, cut, total)}

    renumbering = np.arange(len(reader), dtype=np.uint32)
    if tokenizer is None:
        assert isinstance(reader, Vocabulary)
        tokenizer, renumbering = _choose_vocabulary(reader, spans, train, settings)
    renumbering = np.append(renumbering, np.uint32(NO_ID))
    lacking = dict.fromkeys(spans, 0)
    for name, span in spans.items():
        with (folder / f"{name}.bin").open("wb") as file:
            for block in span.blocks():
                ids, missed = tokenizer.settle(renumbering.take(block, mode="clip"))
                lacking[name] += missed
                file.write(ids.astype(id_type(tokenizer)).tobytes())
    for span in spans.values():
        span.path.unlink(missing_ok=True)
    return tokenizer, lacking


@dataclass(frozen=True)
class _Span:
    """A stretch of a file of token ids."""

    path: Path
    start: int
    stop: int

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(self.start, self.stop, _BLOCK):
            yield np.fromfile(self.path, np.uint32, min(_BLOCK, self.stop - start), offset=4 * start)

    def counts(self, size: int) -> np.ndarray:
        total = np.zeros(size, np.int64)
        for block in self.blocks():
            total += np.bincount(block[block != NO_ID], minlength=size)
        return total


def _choose_vocabulary(
    seen: Vocabulary, spans: Mapping[str, _Span], train: Sequence[str], settings: VocabularySettings
) -> tuple[Vocabulary, np.ndarray]:
    """Returns the vocabulary (control tokens, then the commonest first), and the new id for each id in `seen`."""
    assert seen.unknown is not None
    counts = np.sum([spans[name].counts(len(seen)) for name in train], axis=0)
    counts[[seen.eos, seen.unknown]] = 0
    order = np.argsort(-counts, kind="stable")
    common = order[counts[order] >= settings.min_count][: settings.size - 2]
    # Characters get an unknown token only if some text needs it.
    complete = settings.level == "char" and len(common) == len(seen) - 2
    kept = np.concatenate([[seen.eos] if complete else [seen.eos, seen.unknown], common])
    renumbering = np.full(len(seen), NO_ID, np.uint32)
    renumbering[kept] = np.arange(len(kept))
    tokens = seen.tokens
    return Vocabulary(settings.level, [tokens[index] for index in kept]), renumbering


def _carve_text(source: Source) -> dict[str, Source]:
    cut = int(sum(map(len, source())) * TRAIN_SHARE)

    def part(start: int, stop: int | None) -> Iterator[str]:
        position = 0
        for chunk in source():
            yield chunk[max(0, start - position) : None if stop is None else max(0, stop - position)]
            position += len(chunk)

    return {"train": lambda: part(0, cut), "valid": lambda: part(cut, None)}
