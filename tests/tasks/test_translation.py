import io
import itertools
import json
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

from helpers import DATES, command, record, refused, train
from steadytrain.contracts import Shard
from steadytrain.data import Dates
from steadytrain.data.text.tokenizers import Vocabulary
from steadytrain.models import Seq2Seq
from steadytrain.tasks import Translation
from steadytrain.tasks.decoding import beam_search

EOS = 0


def random_model(seed, vocab_size=7):
    torch.manual_seed(seed)
    model = Seq2Seq(9, vocab_size, width=16, heads=2, feed_forward=16, tied=False).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.35)
    return model


def padded(lengths):
    return torch.randint(1, 7, (len(lengths), max(lengths))), torch.arange(max(lengths)) < torch.tensor(
        lengths
    )[:, None]


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_neither_the_cache_nor_the_batch_changes_an_output(seed, beam):
    model, lengths = random_model(seed), [2, 7, 4, 5]
    (source, mask), limits = padded(lengths), torch.tensor(lengths) + 3
    together = beam_search(model, source, mask, EOS, limits, beam)
    assert any(together)
    assert beam_search(model, source, mask, EOS, limits, beam, cached=False) == together
    for row, length in enumerate(lengths):
        assert beam_search(
            model, source[None, row, :length], mask[None, row, :length], EOS, limits[None, row], beam
        ) == [together[row]]


@pytest.mark.parametrize("seed", range(6))
def test_a_beam_of_one_is_greedy(seed):
    model, (source, mask), tokens = random_model(seed), padded([5]), [EOS]
    while (
        len(tokens) <= 8
        and (following := model(source, mask, torch.tensor([tokens]))[0, -1].argmax().item()) != EOS
    ):
        tokens.append(following)
    assert beam_search(model, source, mask, EOS, torch.tensor([8])) == [tokens[1:]]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_finds_the_best_of_all_outputs(seed, penalty):
    model, (source, mask) = random_model(seed, vocab_size=3), padded([4])

    def score(output):
        logits = model(source, mask, torch.tensor([[EOS, *output]]))[0]
        return (
            -F.cross_entropy(logits, torch.tensor([*output, EOS]), reduction="sum")
            / (len(output) + 1) ** penalty
        )

    outputs = [list(output) for length in range(4) for output in itertools.product((1, 2), repeat=length)]
    assert beam_search(model, source, mask, EOS, torch.tensor([3]), 16, penalty) == [max(outputs, key=score)]


def test_the_reported_loss_leaves_out_padding_and_smoothing():
    model, (source, mask), (target, real) = random_model(0), padded([3, 6]), padded([5, 2])
    task = Translation(
        source_tokenizer=None, tokenizer=Vocabulary("word"), references=None, label_smoothing=0.2
    )
    output = task.step(
        model,
        {"source": source, "source_mask": mask, "target": target, "real": real.flatten().nonzero()[:, 0]},
    )
    alone = [(source[None, row, mask[row]], target[row, real[row]]) for row in range(2)]
    logits = torch.cat(
        [model(words, words > 0, F.pad(wanted[None, :-1], (1, 0)))[0] for words, wanted in alone]
    )
    assert (output.count, output.metrics["accuracy"]) == (7, (logits.argmax(1) == target[real]).sum())
    torch.testing.assert_close(output.loss.sum(), F.cross_entropy(logits, target[real], reduction="sum"))
    torch.testing.assert_close(
        output.objective, F.cross_entropy(logits, target[real], reduction="sum", label_smoothing=0.2)
    )


@pytest.mark.many_runs
def test_generate_translates_line_for_line_and_gives_the_logged_scores(monkeypatch):
    Path("pairs").mkdir()
    sources = [" ".join(f"w{(row * step) % 7}" for step in range(1, 6 + row % 2)) for row in range(28)]
    for split in ("train", "valid"):
        Path(f"pairs/{split}.en").write_text("\n".join(sources))
        Path(f"pairs/{split}.de").write_text("\n".join(sources).upper())
    small = [one for one in DATES if one.startswith(("model.", "policy."))]
    data = (
        "data=parallel_text",
        "data.path=pairs",
        "data.source=en",
        "data.target=de",
        "data.level=bpe",
        "data.shared_vocabulary=true",
        "data.batch_size=2",
    )
    train(
        *data,
        *small,
        "model.shared_embeddings=true",
        "task.scores=[bleu,chrf]",
        "task.beam=2",
        "scheduler=noam",
        "scheduler.warmup_steps=20",
        "optimizer=muon",
        "optimizer.lr=0.03",
        "model.dropout=0",
        "trainer.max_epochs=8",
        "run_dir=run",
    )
    outputs = command("generate", "run", "--input", "pairs/valid.en").out.splitlines()
    logged, references = json.loads(command("evaluate", "run").out), [[line.upper() for line in sources]]
    assert logged["val/bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score)
    assert logged["val/chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert logged["val/chrf"] > 10
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{sources[3]}\r\n\r\n{sources[0]}".encode("utf-16")))
    )
    assert command("generate", "run").out == f"{outputs[3]}\n\n{outputs[0]}\n"
    assert "--top-k does not apply" in refused("generate", "run", "--top-k", "3")


def test_no_date_is_in_two_splits():
    data = Dates(level="char", batch_size=10**5)
    data.prepare()
    dates = [
        tuple(row)
        for split in data.splits
        for row in next(data.stream(split, 0, Shard())).data["target"].tolist()
    ]
    assert len(set(dates)) == len(dates) == 12_000


@pytest.mark.learning
def test_dates_are_learnt():
    train("data=dates", "run_dir=run")
    assert record("run")["metrics"]["test/exact_match"] > 0.99
    assert command("generate", "run", "--prompt", "the 3rd of March, 1987").out == "1987-03-03\n"
