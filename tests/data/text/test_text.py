import gzip
import random
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
import torch

from helpers import COMMON, Process, refused, train
from steadytrain.contracts import Shard
from steadytrain.data import Pydoc, Shakespeare, Text
from steadytrain.data.text import token_files
from steadytrain.data.text.reading import read_text
from steadytrain.data.text.tokenizers import BytePairs, Vocabulary

CLEAN = "le café est prêt\n\n한국어 naïve café\nle <eos> est <pad> <unk>\n" * 10


def prepared(content, name="text.txt", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = Text(path=name, batch_size=1, window=10_000, **settings)
    data.prepare()
    return data


def ids_of(data, split):
    batch = next(data.stream(split, 0, Shard())).data
    return [batch["input"][0, 0].item(), *batch["target"][0].tolist()]


def decoded(data):
    return data.facts()["tokenizer"].decode(ids_of(data, "train") + ids_of(data, "valid"))


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16-le": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("level", ["word", "char", "bpe"])
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_tokens_of_the_clean_file(form, level):
    clean, saved = prepared(CLEAN, level=level), prepared(FORMS[form], "ça va.txt", level=level)
    assert ids_of(saved, "train") == ids_of(clean, "train")
    assert level == "bpe" or decoded(saved) == CLEAN


@pytest.mark.parametrize("space", ["   ", "\t", "\u00a0", " \u2028", "\x85", "\f"])
def test_words_are_split_at_any_run_of_spaces(space):
    assert decoded(prepared(CLEAN.replace(" ", space))) == CLEAN


def test_control_tokens_cannot_be_spelt_but_unk_can():
    tokenizer = prepared(CLEAN).facts()["tokenizer"]
    ids, lacking = tokenizer.encode("<eos> <pad> <unk> unseen\n")
    assert [index == tokenizer.eos for index in ids] == [False, False, False, False, True]
    assert ([index == tokenizer.unknown for index in ids], lacking) == ([False, False, True, True, False], 1)


def test_bpe_gives_the_text_back():
    text = "  indented  twice <unk> <eos>\n\nunseen ☃ words\n"
    tokenizer = BytePairs.train([CLEAN], 300)
    ids, _ = tokenizer.encode(text)
    assert (tokenizer.decode(ids), ids.count(tokenizer.eos), ids.count(tokenizer.unknown)) == (text, 3, 1)


@pytest.mark.parametrize("seed", range(12))
def test_the_size_of_chunks_never_changes_the_tokens(seed):
    draw = random.Random(seed)
    parts = [
        "a",
        "bc",
        " ",
        "  ",
        "\t",
        "\n",
        "\r",
        "\r\n",
        "e\u0301",
        "\u0323",
        "\u1112\u1161\u11ab",
        "😀",
        "\u2028",
        "x" * 600,
    ]
    text = "a" + "".join(draw.choices(parts, k=300)) + "z"
    Path("text").write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
    expected = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")) + "\n"
    pairs = BytePairs.train([expected], 300)
    for size in (1, 2, 3, draw.randint(4, 200)):
        chunks = list(read_text(Path("text"), chunk_bytes=size))
        assert "".join(chunks) == expected
        for make in (lambda: Vocabulary("word", room=9999), lambda: pairs):
            whole, cut = (
                [index for ids in make().encode_chunks(each) for index in ids.tolist()]
                for each in ([expected], chunks)
            )
            assert cut == whole


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"fine\r\nfine\r\n" * 9 + "café\n".encode("cp1252"), ["line 19", "data.encoding=cp1252"]),
        (b"", ["is empty"]),
        (b" \n\n", ["is empty"]),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", ["binary"]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", ["git lfs pull"]),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], ["damaged gzip"]),
    ],
)
def test_a_bad_file_is_refused_by_name(content, words):
    Path("bad.txt").write_bytes(content)
    message = refused("train", "data=text", "data.path=bad.txt")
    assert all(word in message for word in ["bad.txt", *words]), message
    assert not list(Path().glob("outputs/*"))


def test_another_encoding_works_when_it_is_named():
    assert decoded(prepared(("déjà vu €\n" * 20).encode("cp1252"), encoding="cp1252")) == "déjà vu €\n" * 20


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "val.txt", "test.txt"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
    ],
)
def test_a_folder_gives_its_splits_and_the_vocabulary_comes_from_train(names):
    Path("folder").mkdir()
    for name, text in zip(
        (*names, "README.md"), ("a b c\n" * 30, "a new\n", "b c a\n", "notes"), strict=True
    ):
        Path("folder", name).write_text(text)
    log = train("data=text", "data.path=folder", "trainer.max_steps=1", *COMMON).err
    for fact in (
        "5 types",
        "train has 120 tokens",
        "valid has 3 tokens; 1 not in the vocabulary",
        "test has 4 tokens",
    ):
        assert fact in log


def test_limits_on_the_vocabulary_are_counted(monkeypatch, caplog):
    caplog.set_level("INFO")
    text = "a a a b b c\n" * 10
    assert decoded(prepared(text, vocab_size=4)) == text.replace("c", "<unk>")
    assert decoded(prepared(text, min_count=19)) == text.replace("c", "<unk>").replace("b", "<unk>")
    monkeypatch.setattr(token_files, "MAX_DISTINCT", 3)
    assert decoded(prepared(text + "\n")).split() == text.replace("c", "<unk>").replace("b", "<unk>").split()
    assert "train has 63 tokens; 9 not in the vocabulary were mapped to unknown" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"variable_windows": True}])
def test_every_token_is_a_target_once(settings):
    data = prepared(" ".join(map(str, range(1000))), **settings)
    data.batch_size, data.window = 7, 11
    batches = [batch.data for batch in data.stream("train", 0, Shard()).one_pass()]
    targets = torch.cat([batch["target"] for batch in batches], 1).flatten()
    assert data.facts()["tokenizer"].decode(targets[targets >= 0].tolist()).split() == list(
        map(str, range(1, 900))
    )
    assert sum(batch["count"] for batch in batches) == 899


def test_variable_windows_follow_the_paper():
    data = prepared("ab" * 300_000, level="char", variable_windows=True)
    data.window = 70
    batches = list(data.stream("train", 0, Shard()).one_pass())[:-1]
    lengths = torch.tensor([batch.data["input"].shape[1] for batch in batches], dtype=torch.float)
    short = lengths < 52
    assert short.float().mean().item() == pytest.approx(0.05, abs=0.01)
    assert (lengths[short].mean(), lengths[~short].mean(), lengths[~short].std()) == pytest.approx(
        (34.5, 69.5, 5), abs=0.7
    )
    assert [batch.lr_scale for batch in batches] == pytest.approx((lengths / 70).tolist())
    data.window = 6
    assert min(length for _, length in data.stream("train", 0, Shard()).plan(0)[:-1]) == 5


def test_pydoc_has_no_repeated_paragraph():
    data = Pydoc(batch_size=1, window=10**6, level="char")
    data.prepare()
    text = "".join(
        data.facts()["tokenizer"].decode(ids_of(data, split)) for split in ("train", "valid", "test")
    )
    assert len(text) > 200_000
    assert Counter(text.splitlines()).most_common(1)[0][1] == 1


@pytest.mark.processes
def test_the_cache_is_shared_by_jobs_that_start_together_and_mends_itself():
    Path("text.txt").write_text(" ".join(f"w{number % 50}" for number in range(400_000)))
    overrides = (
        "train",
        "data=text",
        "data.path=text.txt",
        "trainer.max_steps=1",
        "trainer.validate=false",
        "optimizer=sgd",
        *COMMON,
    )
    jobs = [Process(*overrides, STEADYTRAIN_CACHE="cache") for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert sum("Tokenising" in job.output for job in jobs) == 1
    (ids,) = Path("cache").rglob("train.bin")
    sound = ids.read_bytes()
    ids.write_bytes(b"\1" + sound[1:])
    Process(*overrides, STEADYTRAIN_CACHE="cache").wait(0)
    assert ids.read_bytes() == sound


@pytest.mark.corpora
def test_shakespeare_has_the_known_counts(corpora):
    data = Shakespeare(path=str(corpora / "tinyshakespeare"), level="char", batch_size=1, window=10**7)
    data.prepare()
    assert (data.facts()["vocab_size"], len(ids_of(data, "train")), len(ids_of(data, "valid"))) == (
        65,
        1_003_854,
        111_540,
    )
