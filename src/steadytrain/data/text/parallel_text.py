"""Line-aligned sentence pairs for translation: the user's files, and Multi30k."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.contracts import BatchStream, Shard
from steadytrain.contracts.settings import Count
from steadytrain.data.download import download
from steadytrain.data.locating import existing, file_checksums
from steadytrain.data.text.buckets import Buckets, Sentences
from steadytrain.data.text.corpus import Corpus
from steadytrain.data.text.pair_files import find_pair_files, is_held_out, read_pairs
from steadytrain.data.text.reading import CHUNK_BYTES, lines
from steadytrain.data.text.token_files import tokenise
from steadytrain.data.text.tokenizers import Tokenizer
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

_SIDES = ("source", "target")


@dataclass(kw_only=True)
class SentencePairs(Corpus):
    """A corpus of source and target sentences, batched by length."""

    batch_tokens: Count | None = None  # a budget per batch, in place of `batch_size` sentences
    max_length: Count = 1024  # longer training pairs are dropped; held-out pairs never are
    shared_vocabulary: bool = False
    source_prefix: str | None = None  # for a pretrained model, such as T5's "translate English to German: "

    domain = "parallel text"
    plain_samples_are = "pairs"
    _SIDES = _SIDES
    _FURTHER_FILES = ("a list of a source file", "a target file")

    @abstractmethod
    def _pairs(self) -> Mapping[str, Iterable[tuple[str, str]]]:
        """Returns the (source, target) pairs of each split."""

    def _reading_settings(self) -> list[Any]:
        return [self.shared_vocabulary, *filter(None, [self.source_prefix])]

    def _tokenizers_in(self, folder: Path | None) -> dict[str, Tokenizer]:
        if self.source_prefix and not self.pretrained:
            raise UsageError("data.source_prefix is for a pretrained model, so it would have no effect.")
        found = super()._tokenizers_in(folder)
        return found | (
            {"source": self.pretrained.tokenizer_for("source", self.source_prefix)}
            if self.source_prefix
            else {}
        )

    def _build(self, folder: Path, given: Mapping[str, Tokenizer]) -> dict[str, Any]:
        encoding = getattr(self, "encoding", "utf-8")
        further = {split: read_pairs(paths, encoding) for split, paths in self._further().items()}
        splits = {**self._pairs(), **further}
        notes = [_write_sides(folder, split, pairs) for split, pairs in splits.items()]
        for sides in [_SIDES] if self.shared_vocabulary and not self.pretrained else [_SIDES[:1], _SIDES[1:]]:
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
        } | ({"auto_class": "AutoModelForSeq2SeqLM"} if self.pretrained else {})

    def _references(self, split: str) -> list[str]:
        return list(lines(_chunks(self._folder / f"{split}.target.txt")))

    def _sentences(self, split: str) -> list[Sentences]:
        return [Sentences(self._ids(f"{split}.{side}", side), self._tokenizers[side].eos) for side in _SIDES]

    def plain_samples(self, split: str) -> Iterable[tuple[int, Any]]:
        return enumerate(zip(*self._sentences(split), strict=True))

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        source, target = self._sentences(split)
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
    """The user's pairs: a folder of train.<source>, train.<target> and so on, or one tab-separated file."""

    path: str | None = None
    source: str = "src"
    target: str = "tgt"
    encoding: str = "utf-8"
    files: Mapping[str, Any] | None = None

    def _locate(self) -> Path | None:
        return None if self.path is None else existing(self.path, "")

    def _fingerprints(self) -> dict[str, str]:
        self._files = find_pair_files(self._locate(), self.files, (self.source, self.target))
        return file_checksums(
            {
                f"{split}.{side}": path
                for split, paths in self._files.items()
                for side, path in zip(_SIDES, paths, strict=False)
            }
        )

    def _reading_settings(self) -> list[Any]:
        return [*super()._reading_settings(), self.encoding]

    def _pairs(self) -> Mapping[str, Iterable[tuple[str, str]]]:
        pairs = {split: read_pairs(paths, self.encoding) for split, paths in self._files.items()}
        if "valid" not in pairs:
            pairs["valid"] = filter(is_held_out, read_pairs(self._files["train"], self.encoding))
            pairs["train"] = filterfalse(is_held_out, pairs["train"])
        return pairs


@dataclass(kw_only=True)
class Multi30k(ParallelText):
    """The Multi30k corpus (Elliott, Frank, Sima'an and Specia, 2016), for non-commercial research and education."""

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
        return existing(self.path, "") if self.path else download("multi30k", self.url, checksums)
