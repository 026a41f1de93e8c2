"""Line-aligned sentence pairs for translation: the user's files, and Multi30k."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.contracts import BatchStream, Shard
from steadytrain.data.locating import existing, find_splits
from steadytrain.data.text.buckets import Buckets, Sentences
from steadytrain.data.text.corpus import Corpus, file_checksums
from steadytrain.data.text.download import download
from steadytrain.data.text.reading import CHUNK_BYTES, lines, read_text
from steadytrain.data.text.token_files import tokenise
from steadytrain.data.text.tokenizers import Tokenizer
from steadytrain.errors import UsageError
from steadytrain.values import Count

log = logging.getLogger(__name__)

_SIDES = ("source", "target")


@dataclass(kw_only=True)
class SentencePairs(Corpus):
    """A corpus of source and target sentences, batched by length."""

    batch_tokens: Count | None = None  # a budget per batch, in place of `batch_size` sentences
    max_length: Count = 1024  # longer training pairs are dropped; held-out pairs never are
    shared_vocabulary: bool = False

    domain = "parallel text"
    _FURTHER_FILES = ("a list of a source file", "a target file")

    @abstractmethod
    def _pairs(self) -> Mapping[str, Iterable[tuple[str, str]]]:
        """By split."""

    def _reading_settings(self) -> list[Any]:
        return [self.shared_vocabulary]

    def _build(self, folder: Path, given: Mapping[str, Tokenizer]) -> dict[str, Any]:
        encoding = getattr(self, "encoding", "utf-8")
        further = {
            split: _aligned(source, target, encoding) for split, (source, target) in self._further().items()
        }
        splits = {**self._pairs(), **further}
        notes = [_write_sides(folder, split, pairs) for split, pairs in splits.items()]
        for sides in [_SIDES] if self.shared_vocabulary else [_SIDES[:1], _SIDES[1:]]:
            names = [f"{split}.{side}" for split in splits for side in sides]
            sources = {name: partial(_chunks, folder / f"{name}.txt") for name in names}
            train = [f"train.{side}" for side in sides]
            tokenizer, lacking = tokenise(sources, train, self._vocabulary, folder, given.get(sides[0]))
            for side in sides:
                tokenizer.save(folder / f"{side}.tokenizer.json")
            notes.append(
                f"the {' and '.join(sides)} vocabulary has {len(tokenizer):,} types, by {self.level}"
            )
            notes += [self._token_note(folder, name, tokenizer, count) for name, count in lacking.items()]
        # Held-out targets stay as text: BLEU must not count an unknown word as matching another.
        for path in [*folder.glob("*.source.txt"), folder / "train.target.txt"]:
            path.unlink()
        return {"splits": list(splits), "notes": notes}

    def facts(self) -> dict[str, Any]:
        source, target = (self._tokenizers[side] for side in _SIDES)
        return {
            "source_vocab_size": len(source),
            "vocab_size": len(target),
            "source_tokenizer": source,
            "tokenizer": target,
            "shared_vocabulary": self.shared_vocabulary,
            "references": self._references,
        }

    def _references(self, split: str) -> list[str]:
        return list(lines(_chunks(self._folder / f"{split}.target.txt")))

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        source, target = (
            Sentences(self._ids(f"{split}.{side}", side), self._tokenizers[side].eos) for side in _SIDES
        )
        if split != "train":
            limits = (
                (self.eval_batch_size, None) if self.eval_batch_size else (self.batch_size, self.batch_tokens)
            )
            return Buckets(source, target, np.arange(len(source.lengths)), limits, shard, None)
        kept = np.flatnonzero(np.maximum(source.lengths, target.lengths) - 1 <= self.max_length)
        if dropped := len(source.lengths) - len(kept):
            log.warning("Data: %d train pairs over data.max_length=%d were dropped", dropped, self.max_length)
        if not len(kept):
            raise UsageError(
                f"Every training pair is longer than data.max_length={self.max_length}. Raise it."
            )
        return Buckets(source, target, kept, (self.batch_size, self.batch_tokens), shard, seed)


def _write_sides(folder: Path, split: str, pairs: Iterable[tuple[str, str]]) -> str:
    kept = dropped = 0
    with (
        (folder / f"{split}.source.txt").open("w", encoding="utf-8") as sources,
        (folder / f"{split}.target.txt").open("w", encoding="utf-8") as targets,
    ):
        for pair in pairs:
            source, target = (" ".join(side.split()) for side in pair)
            if source and target:
                sources.write(source + "\n")
                targets.write(target + "\n")
                kept += 1
            else:
                dropped += 1
    if not kept:
        raise UsageError(f"Too little data: the {split} split has no pair with text on both sides.")
    return f"{split} has {kept:,} pairs" + (
        f"; {dropped:,} with an empty side were dropped" if dropped else ""
    )


def _chunks(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


@dataclass(kw_only=True)
class ParallelText(SentencePairs):
    """A folder with train.<source>, train.<target>, and the same for valid and, optionally, test."""

    path: str | None = None
    source: str = "src"
    target: str = "tgt"
    encoding: str = "utf-8"

    def _locate(self) -> Path:
        return existing(self.path, f"a folder with train.{self.source}, train.{self.target} and valid files")

    def _fingerprints(self) -> dict[str, str]:
        folder = self._locate()
        try:
            sources, targets = (
                find_splits(folder, f"{{}}.{suffix}", partial(_has_suffix, suffix))
                for suffix in (self.source, self.target)
            )
        except UsageError as error:
            raise UsageError(f"{error} data.source and data.target name the two endings.") from error
        if sources.keys() != targets.keys():
            raise UsageError(f"{(sources | targets)['test']} has no counterpart in the other language.")
        self._files = {split: (sources[split], targets[split]) for split in sources}
        return file_checksums(
            {
                f"{split}.{side}": path
                for split, paths in self._files.items()
                for side, path in zip(_SIDES, paths, strict=True)
            }
        )

    def _reading_settings(self) -> list[Any]:
        return [*super()._reading_settings(), self.encoding]

    def _pairs(self) -> Mapping[str, Iterable[tuple[str, str]]]:
        return {split: _aligned(*paths, self.encoding) for split, paths in self._files.items()}


def _aligned(source: Path, target: Path, encoding: str) -> Iterator[tuple[str, str]]:
    counts, surplus = [0, 0], False
    for pair in zip_longest(*(lines(read_text(path, encoding)) for path in (source, target))):
        counts = [count + (side is not None) for count, side in zip(counts, pair, strict=True)]
        if None in pair:
            surplus = True
        else:
            yield pair[0], pair[1]
    if surplus:
        raise UsageError(
            f"{source} has {counts[0]} lines and {target} has {counts[1]}, so line {min(counts) + 1} "
            "has no partner. Line n of one file must translate line n of the other."
        )


def _has_suffix(suffix: str, path: Path) -> bool:
    name = path.name.removesuffix(".gz")
    return name.endswith(f".{suffix}") or name.removesuffix(".txt").endswith(f".{suffix}")


@dataclass(kw_only=True)
class Multi30k(ParallelText):
    """Elliott, Frank, Sima'an and Specia, 2016; for non-commercial research and education."""

    source: str = "en"
    target: str = "de"
    url: str = (
        "https://raw.githubusercontent.com/multi30k/dataset/"
        "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok"
    )

    def _locate(self) -> Path:
        checksums = {
            "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
            "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
            "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
            "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
            "test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
            "test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
        }
        return super()._locate() if self.path else download("multi30k", self.url, checksums)
