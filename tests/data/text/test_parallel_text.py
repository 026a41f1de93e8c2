import random
from pathlib import Path

import pytest

from helpers import refused
from steadytrain.contracts import Shard
from steadytrain.data import ParallelText


def write(source, target):
    Path("pairs").mkdir(exist_ok=True)
    for split in ("train", "valid"):
        Path(f"pairs/{split}.src").write_bytes(source.encode())
        Path(f"pairs/{split}.tgt").write_bytes(target.encode())


def batches_of(split="train", **settings):
    data = ParallelText(path="pairs", **settings)
    data.prepare()
    return data, list(data.stream(split, 0, Shard()).one_pass())


def pairs_in(data, batches):
    tokenizers = {"source": data.facts()["source_tokenizer"], "target": data.facts()["tokenizer"]}
    sides = (
        [tokenizer.decode(row).strip() for batch in batches for row in batch.data[side].tolist()]
        for side, tokenizer in tokenizers.items()
    )
    return sorted(zip(*sides, strict=True))


@pytest.mark.parametrize("level", ["word", "char", "bpe"])
@pytest.mark.parametrize("inside", ["\u2028", "\x85", "\f", "\t", "\x1c"])
def test_only_real_line_ends_split_lines(inside, level):
    write(f"a{inside}b\r\nc\r\n", "x\ny <eos> z")
    assert pairs_in(*batches_of(level=level)) == [("a b", "x"), ("c", "y <eos> z")]


def test_dropped_pairs_are_counted(caplog):
    caplog.set_level("INFO")
    write("a\n \nb\nc\nd d d\n", "A\nlost\n\nC\nD\n")
    assert pairs_in(*batches_of(max_length=2)) == [("a", "A"), ("c", "C")]
    assert "train has 3 pairs; 2 with an empty side were dropped" in caplog.text
    assert "1 train pairs over data.max_length=2 were dropped" in caplog.text
    assert len(pairs_in(*batches_of("valid", max_length=2))) == 3


def test_unequal_line_counts_are_refused():
    write("a\nb\nc\n", "A\nB\n")
    message = refused("train", "data=parallel_text", "data.path=pairs")
    assert all(part in message for part in ("train.src has 3 lines", "train.tgt has 2", "line 3"))


@pytest.mark.parametrize("limit", [{"batch_size": 16}, {"batch_tokens": 200}])
def test_buckets_hold_each_pair_once_with_little_padding(limit):
    draw = random.Random(0)
    lengths = [draw.randint(3, 20) for _ in range(2000)]
    write(
        "".join("s " * (length + draw.randint(0, 2)) + "\n" for length in lengths),
        "".join("t " * length + "\n" for length in lengths),
    )
    _, batches = batches_of(**limit)
    assert sorted(sample for batch in batches for sample in batch.samples) == list(range(2000))
    assert sum(len(batch.data["real"]) for batch in batches) == sum(lengths) + 2000
    assert sum(batch.data["target"].numel() for batch in batches) < 1.02 * (sum(lengths) + 2000)
    assert max(
        batch.data["source"].numel() if "batch_tokens" in limit else len(batch.samples) for batch in batches
    ) <= max(limit.values())
