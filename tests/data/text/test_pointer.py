"""The cache pointer, against the paper's formula worked token by token."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import steadytrain
from helpers import COMMON, POINTS, command, refused, train
from pretrained import tiny
from steadytrain.launch.saved_run import SavedRun
from steadytrain.tasks.pointer import Pointer, Reading

TEXT = ("data=text", "data.path=text", "data.window=6", "data.batch_size=6", "trainer.max_epochs=2", *COMMON)
FIXED = ("--pointer-window", "25", "--pointer-theta", "0.7", "--pointer-lambda", "0.3")


class Bigrams(nn.Module):
    def __init__(self, vocab_size, layout="batch"):
        super().__init__()
        self.embedding, self.output, self.layout = (
            nn.Embedding(vocab_size, 8),
            nn.Linear(8, vocab_size),
            layout,
        )
        self.aside = nn.Linear(8, vocab_size)
        self.output.bias.data[1] = (
            9  # so the likeliest token is always the same, and tells nothing of the layout
        )

    def forward(self, tokens):
        if self.layout == "time":
            return self.output(self.embedding(tokens.t())).transpose(0, 1)
        if self.layout == "named":
            return self.output(input=self.embedding(tokens))
        if self.layout == "aside":
            hidden = self.embedding(tokens)
            return self.output(hidden) + 0 * self.aside(hidden.flip(1))
        if self.layout == "tied":
            return self.embedding(tokens) @ self.embedding.weight.T
        return self.output(self.embedding(tokens))


def write_text():
    """Each stretch has a few words of its own, which only a cache can know."""
    Path("text").mkdir()
    draw = random.Random(0)
    for split, stretches in ("train", 20), ("valid", 4), ("test", 3):
        topics = (draw.sample(range(30), 3) for _ in range(stretches))
        words = (f"w{word}" for topic in topics for word in draw.choices(topic, k=47))
        Path(f"text/{split}.txt").write_text(" ".join(words) + "\n")


def evaluate(*flags):
    return json.loads(command("evaluate", "run", *flags).out)


def by_the_formula(hidden, probabilities, targets, window, theta, share):
    total = 0.0
    for now, target in enumerate(targets):
        probability = probabilities[now]
        if now:
            past = range(max(0, now - window), now)
            weights = {then: math.exp(theta * float(hidden[now] @ hidden[then])) for then in past}
            vote = sum(weights[then] for then in past if targets[then] == target) / sum(weights.values())
            probability = (1 - share) * probability + share * vote
        total -= math.log(probability)
    return total / len(targets)


def on_the_whole_text(hidden_of, head, window=25, theta=0.7, share=0.3):
    tokenizer = SavedRun("run").task.tokenizer
    tokens = torch.tensor(tokenizer.encode(Path("text/valid.txt").read_text())[0])
    with torch.no_grad():
        hidden = hidden_of(tokens[:-1])
        probabilities = head(hidden).softmax(1)[torch.arange(len(hidden)), tokens[1:]]
    return by_the_formula(hidden, probabilities.tolist(), tokens[1:].tolist(), window, theta, share)


@pytest.mark.parametrize("window", [1, 7, 5000])
def test_the_pieces_join_up(window, monkeypatch):
    monkeypatch.setattr("steadytrain.tasks.pointer._TOKENS_AT_ONCE", 16)
    torch.manual_seed(0)
    reading = Reading(torch.randn(70, 3), torch.randint(5, (70,)), 3 * torch.rand(70))
    expected = by_the_formula(reading.hidden, (-reading.losses).exp(), reading.targets, window, 0.5, 0.2)
    assert Pointer(window, 0.5, 0.2).loss(reading) == pytest.approx(expected, rel=1e-5)


@pytest.mark.many_runs
def test_an_lstm_is_scored_by_the_formula():
    write_text()
    train(*TEXT, "model.embedding_size=8", "model.hidden_size=8", "data.eval_batch_size=1", "run_dir=run")
    model, scores = steadytrain.load("run").model, evaluate(*FIXED)
    expected = on_the_whole_text(lambda tokens: model.features(tokens[None]).hidden[0], model.head)
    assert scores["val/pointer_loss"] == pytest.approx(expected, rel=1e-5)
    assert scores["val/pointer_ppl"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert evaluate().items() < scores.items()
    assert evaluate("--pointer-lambda", "0")["val/pointer_loss"] == pytest.approx(
        scores["val/loss"], rel=1e-5
    )


@pytest.mark.many_runs
@pytest.mark.parametrize("layout", ["batch", "time", "named", "aside"])
def test_a_users_model_in_square_batches_is_scored_in_the_texts_order(layout):
    write_text()
    train(
        *TEXT, "model=custom", f"model._target_={__name__}.Bigrams", f"+model.layout={layout}", "run_dir=run"
    )
    model = steadytrain.load("run").model
    expected = on_the_whole_text(model.embedding, model.output)
    assert evaluate(*FIXED)["val/pointer_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.many_runs
def test_the_settings_are_chosen_on_validation():
    write_text()
    train(*TEXT, "model=transformer", "model.width=8", "model.heads=1", "run_dir=run")
    valid, test = (evaluate("--pointer-window", "25", "--split", split) for split in ("valid", "test"))
    chosen = [valid["pointer/theta"], valid["pointer/lambda"]]
    assert [test["pointer/theta"], test["pointer/lambda"]] == chosen
    assert test["test/pointer_loss"] < test["test/loss"] - 0.3
    assert valid["val/pointer_loss"] < evaluate(*FIXED)["val/pointer_loss"]


@pytest.mark.parametrize("lora", ["null", "{r:2,target_modules:[lm_head]}"])
def test_a_pretrained_model_has_one_too(lora):
    train(*tiny("gpt2"), f"model.lora={lora}", "optimizer.lr=0.1", *COMMON, "run_dir=run")
    scores = evaluate("--pointer-lambda", "0")
    assert scores["val/pointer_loss"] == pytest.approx(scores["val/loss"], rel=1e-5)


@pytest.mark.many_runs
def test_what_it_cannot_score_is_refused(monkeypatch):
    train(*POINTS, "run_dir=points")
    assert "needs task=language" in refused("evaluate", "points", "--pointer")
    write_text()
    train(*TEXT, "model=custom", f"model._target_={__name__}.Bigrams", "+model.layout=tied", "run_dir=tied")
    assert "nn.Linear" in refused("evaluate", "tied", "--pointer")
    assert "below 1" in refused("evaluate", "tied", "--pointer-lambda", "1")
    train(*TEXT, "model=custom", f"model._target_={__name__}.Bigrams", "run_dir=run")
    monkeypatch.setattr("steadytrain.data.text.pointer._MAX_BYTES", 5000)
    assert "in memory" in refused("evaluate", "run", "--pointer")
