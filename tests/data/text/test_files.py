"""Text as people get it: JSON Lines, files of pairs, and other tools' names."""

import csv
import json
import logging
from pathlib import Path

import pytest

from helpers import COMMON, refused, train
from steadytrain.contracts import Shard
from steadytrain.data import ParallelText, Text
from steadytrain.data.text.pair_files import read_pairs
from steadytrain.errors import UsageError

SOURCES = [f"the baker {at} waits ." for at in range(60)]
TARGETS = [f"der Bäcker {at} wartet ." for at in range(60)]


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def read(data, vocabulary_from=None):
    """Each split's text, or its pairs."""
    data.prepare(vocabulary_from)
    facts, found = data.facts(), {}
    for split in data.splits:
        batch = next(data.stream(split, 0, Shard())).data
        if "source" in batch:
            sides = zip(batch["source"].tolist(), batch["target"].tolist(), strict=True)
            found[split] = sorted(
                (facts["source_tokenizer"].decode(one).strip(), facts["tokenizer"].decode(other).strip())
                for one, other in sides
            )
        else:
            found[split] = facts["tokenizer"].decode(batch["target"][0].tolist())
    return found


def text(path, **settings):
    return Text(path=path, level="char", batch_size=1, window=10_000, **settings)


def pairs(path, **settings):
    return ParallelText(path=path, level="char", batch_size=200, **settings)


def write_folder(name, pattern="{split}.{side}"):
    for side, lines in ("src", SOURCES), ("tgt", TARGETS):
        write(f"{name}/{pattern.format(split='train', side=side)}", lines[:50])
        write(f"{name}/{pattern.format(split='val', side=side)}", lines[50:])


def test_json_lines_give_their_text():
    write("plain.txt", TARGETS)
    documents = ["\r\n".join(TARGETS[at : at + 2]) for at in range(0, 60, 2)]
    write("a.JSONL", [json.dumps({"id": 1, "text": one}) for one in documents] + ["", '{"text": null}'])
    write("b.json", [json.dumps({"body": one}) for one in documents])
    assert read(text("a.JSONL")) == read(text("b.json", text_field="body")) == read(text("plain.txt"))
    for line, said in (
        ('{"texts": "a"}', "line 2 has no field 'text'.*'texts'"),
        ("{", "line 2 is not JSON"),
        ('{"text": 1}', "not text"),
    ):
        write("c.jsonl", ['{"text": "a"}', line])
        with pytest.raises(UsageError, match=said):
            read(text("c.jsonl"))


def test_other_json_is_not_trained_on_with_its_braces():
    write("a.json", [json.dumps([{"instruction": line} for line in SOURCES], indent=2)])
    write("b.json", [json.dumps({"body": line}) for line in SOURCES])
    for name, settings, said in (
        ("a.json", {}, "array"),
        ("a.json", {"text_field": "instruction"}, "array"),
        ("b.json", {}, "text_field"),
    ):
        with pytest.raises(UsageError, match=said):
            read(text(name, **settings))


def test_a_run_that_began_on_the_braces_goes_on_with_them():
    write("a.txt", [json.dumps({"text": line}) for line in SOURCES])
    begun = text("a.txt")
    before = read(begun)
    begun.save(Path("saved"))
    Path("a.txt").rename("a.jsonl")
    assert read(text("a.jsonl"), Path("saved")) == before != read(text("a.jsonl"))


def test_unspaced_text_gets_a_suggestion(caplog):
    write("a.txt", [f"老师今天在家看第{at}本书。" for at in range(60)])
    write("b.txt", [f"老师 今天 在家 看 第{at}本 书 。" for at in range(60)])
    for name, level, is_told in ("b.txt", "word", False), ("a.txt", "char", False), ("a.txt", "word", True):
        Text(path=name, level=level, batch_size=2).prepare()
        assert ("data.level=char" in caplog.text) == is_told


def test_other_names_and_a_blank_tail_give_the_clean_pairs():
    write_folder("clean")
    clean = read(pairs("clean"))
    assert clean["train"] == sorted(zip(SOURCES[:50], TARGETS[:50], strict=True))
    write_folder("opennmt", "{side}-{split}.txt")
    write_folder("tail")
    write("tail/train.src", [*SOURCES[:50], "", " "])
    for split in ("train", "val"):
        sides = (
            Path(f"clean/{split}.{side}").read_text(encoding="utf-8").splitlines() for side in ("src", "tgt")
        )
        write(f"tabbed/{split}.tsv", map("\t".join, zip(*sides, strict=True)))
    named = {"train": ["clean/train.src", "clean/train.tgt"], "valid": "tabbed/val.tsv"}
    assert (
        read(pairs("opennmt"))
        == read(pairs("tail"))
        == read(pairs("tabbed"))
        == read(pairs(None, files=named))
        == clean
    )


def test_a_file_of_pairs_is_split_by_source():
    both = [*zip(SOURCES, TARGETS, strict=True), *zip(SOURCES, TARGETS[::-1], strict=True)]
    write("pairs.txt", [f"{source}\t{target}\tCC0 #1" for source, target in both] + [""])
    found = read(pairs("pairs.txt"))
    assert sorted(found["train"] + found["valid"]) == sorted(both)
    assert 4 <= len(found["valid"]) <= 24
    assert not dict(found["train"]).keys() & dict(found["valid"]).keys()
    write("pairs.txt", ["a\tb", "c d"])
    with pytest.raises(UsageError, match="line 2 has no tab"):
        read(pairs("pairs.txt"))


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_a_spreadsheets_quotation_marks_are_not_the_sentences(quoting):
    both = [('"Go"', 'er sagt "geh"'), ("a b", "c d")]
    with open("pairs.tsv", "w", newline="") as file:
        quote = None if quoting == csv.QUOTE_NONE else '"'
        csv.writer(file, delimiter="\t", quoting=quoting, quotechar=quote).writerows(both)
    assert list(read_pairs([Path("pairs.tsv")], "utf-8")) == both


def test_one_of_several_test_sets_is_chosen_by_name(caplog):
    caplog.set_level(logging.WARNING)
    write_folder("data")
    for year, at in (2016, 1), (2017, 2):
        write(f"data/test_{year}.src", [SOURCES[at]])
        write(f"data/test_{year}.tgt", [TARGETS[at]])
    assert "test" not in read(pairs("data"))
    assert caplog.text.count("data.files.test") == 1
    for name in ("test_2017", "test_2017.src", 2017, ["test_2017.src", "test_2017.tgt"]):
        assert read(pairs("data", files={"test": name}))["test"] == [(SOURCES[2], TARGETS[2])]
    assert "Did you mean" in refused(
        "train", "data=parallel_text", "data.path=data", "data.files.test=test_2018"
    )


def test_files_named_outright_are_found_from_any_folder(monkeypatch):
    write("a.txt", SOURCES)
    write("b.txt", SOURCES[:9])
    small = ("model=lstm", "model.hidden_size=4", "model.embedding_size=4", "trainer.max_steps=1", *COMMON)
    assert (
        "valid has 54 tokens"
        in train("data=text", "data.files.train=a.txt", "data.files.valid=b.txt", *small, "run_dir=run").err
    )
    monkeypatch.chdir("run")
    train("resume=.", "trainer.max_steps=2")
