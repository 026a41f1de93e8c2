import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ordinary
import toys
from helpers import (
    DATES,
    LANGUAGE,
    OWN,
    POINTS,
    assert_same_run,
    checkpoint_steps,
    comparable,
    lines,
    record,
    state,
    train,
    values,
)
from steadytrain.contracts import Shard
from steadytrain.data import Pydoc
from steadytrain.data.text.tokenizers import Tokenizer
from steadytrain.engine.tags import mean_scalars
from steadytrain.models import LSTM

NET = (*(one for one in POINTS if not one.startswith("model.")), "model=custom", "model._target_=toys.Net")


def test_losses_equal_a_plain_loop():
    train(
        *NET,
        "+model.dropout=0.3",
        "+model.norm=true",
        "data.shuffle=false",
        "optimizer.lr=0.2",
        "optimizer.momentum=0.5",
        "optimizer.weight_decay=0.01",
        "trainer.clip_norm=0.5",
        "seed=3",
        "run_dir=run",
    )

    data, held_out = toys.Points(90, 0), toys.Points(41, 1)
    torch.manual_seed(3)
    model = toys.Net(norm=True, dropout=0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5, weight_decay=0.01)
    steps, norms, epochs, validations = [], [], [], []
    for _ in range(2):
        model.train()
        total = 0.0
        for x, y in zip(data.points.split(16), data.labels.split(16), strict=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            steps.append(loss.item())
            total += loss.item() * len(y)
        epochs.append(total / 90)
        validations.append(F.cross_entropy(model.eval()(held_out.points), held_out.labels).item())

    for tag, expected in {
        "train/loss_step": steps,
        "train/grad_norm": norms,
        "train/loss": epochs,
        "val/loss": validations,
    }.items():
        assert values("run", tag) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(state("run")["shared"]["model"], model.state_dict())


def test_language_losses_equal_a_plain_loop():
    words = [f"w{number * number % 11}" for number in range(120)]
    Path("text").mkdir()
    for split in ("train", "valid"):
        Path(f"text/{split}.txt").write_text(" ".join(words) + "\n")
    settings = (
        "model.hidden_size=8",
        "model.embedding_size=8",
        "model.layers=1",
        "model.dropout=0",
        "model.unigram_bias=false",
    )
    train(
        "data=text",
        "data.path=text",
        "model=lstm",
        *settings,
        "data.batch_size=4",
        "data.window=7",
        "optimizer=sgd",
        "trainer.max_epochs=1",
        "trainer.log_every=1",
        "trainer.device=cpu",
        "run_dir=run",
    )

    tokenizer = Tokenizer.load(Path("run/data/text.tokenizer.json"))
    ids = torch.tensor([*map(tokenizer.tokens.index, words), tokenizer.eos])
    inputs, targets = ids[:-1].view(4, 30).t(), ids[1:].view(4, 30).t()
    torch.manual_seed(0)
    model = LSTM(len(tokenizer), 8, 8, 1, 0.0)
    optimizer, hidden, losses = torch.optim.SGD(model.parameters(), lr=20), None, []
    for x, y in zip(inputs.split(7), targets.split(7), strict=True):
        optimizer.zero_grad()
        output, hidden = model.lstms[0](model.embedding(x), hidden)
        hidden = tuple(part.detach() for part in hidden)
        loss = F.cross_entropy(
            F.linear(output, model.head.weight, model.head.bias).flatten(0, 1), y.flatten()
        )
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        losses.append(loss.item())
    assert values("run", "train/loss_step") == pytest.approx(losses, rel=1e-4)


def test_a_seed_decides_everything():
    for run, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(*LANGUAGE, f"seed={seed}", f"run_dir={run}")
    assert_same_run("a", "b")
    assert values("a", "train/loss_step")[0] != values("c", "train/loss_step")[0]


def test_validation_and_logging_do_not_touch_training():
    train(*POINTS, "model.dropout=0.5", "run_dir=a")
    train(
        *POINTS,
        "model.dropout=0.5",
        "trainer.validate=false",
        "trainer.log_every=5",
        "policy.spike=null",
        "run_dir=b",
    )
    assert comparable(state("a")["shared"]["model"]) == comparable(state("b")["shared"]["model"])


@pytest.mark.parametrize(
    "base",
    [POINTS, (*DATES, "optimizer=sgd", "model.dropout=0", "data.train_size=16")],
    ids=["samples", "lengths"],
)
def test_accumulation_equals_the_large_batch(base):
    train(*base, "data.batch_size=32", "run_dir=large")
    train(
        *base,
        "data.batch_size=5" if base is not POINTS else "data.batch_size=8",
        "trainer.accumulate=4",
        "run_dir=small",
    )
    for tag in ("train/loss_step", "train/grad_norm", "val/loss"):
        assert values("small", tag) == pytest.approx(values("large", tag), rel=1e-4)


def test_limits():
    train(
        *POINTS, "trainer.max_epochs=null", "trainer.steps_per_epoch=4", "trainer.max_steps=10", "run_dir=run"
    )
    assert [(line["epoch"], line["step"]) for line in lines("run", "epoch")] == [(0, 4), (1, 8), (2, 10)]
    assert state("run")["ranks"][0]["stream"] == {"pass": 1, "index": 4}


@pytest.mark.parametrize("recorder", ["policy.spike.action=record", "policy.spike=null"])
def test_a_non_finite_loss_ends_the_run_before_it_reaches_the_weights(recorder):
    train(
        *POINTS,
        "+data.train.poison=40",
        "+data.train.poison_by=nan",
        "data.shuffle=false",
        "checkpoint.every_steps=1",
        recorder,
        "run_dir=run",
        expect=3,
    )
    assert (record("run")["status"], record("run")["reason"]) == ("diverged", "non-finite loss at step 3")
    assert values("run", "train/loss_step")[-1] == "nan"
    assert checkpoint_steps("run")[-1] == 2
    assert all(tensor.isfinite().all() for tensor in state("run")["shared"]["model"].values())


def test_the_perplexity_of_a_huge_loss_is_infinite():
    assert mean_scalars("val", {"loss": 1e6, "count": 2}, counts_tokens=True)["val/ppl"] == math.inf


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "base", [(*LANGUAGE, "optimizer.lr=1", "trainer.max_epochs=1"), DATES], ids=["language", "translation"]
)
def test_16_bit_training_follows_32_bit_training(base, precision):
    train(*base, "run_dir=full")
    train(*base, f"trainer.precision={precision}", "run_dir=half")
    assert values("half", "val/loss") != values("full", "val/loss")
    assert values("half", "val/loss") == pytest.approx(values("full", "val/loss"), rel=0.05)


def test_fp16_overflow_shrinks_the_scale_and_is_no_incident():
    train(
        *POINTS,
        "+data.train.poison=0",
        "+data.train.poison_by=500",
        "data.shuffle=false",
        "trainer.precision=fp16",
        "run_dir=run",
    )
    assert values("run", "train/lr")[0] == 0
    assert state("run")["shared"]["scaler"]["scale"] < 2**16
    assert not Path("run/incidents").exists()


@pytest.mark.processes
def test_compiling_takes_effect_and_checkpoints_serve_plain_code_too():
    run = (
        *OWN,
        "model._target_=ordinary.Compiled",
        *ordinary.PARTLY_LABELLED,
        "task.loss=ordinary.weighted_loss",
    )
    train(*run, "trainer.compile=true", "trainer.max_epochs=1", "run_dir=mixed")
    train("resume=mixed", "trainer.compile=false", "trainer.max_epochs=2")
    doubled_at_first = (
        "+policy=switch",
        "policy.switch.target=model.gain",
        "policy.switch.epoch_to_value={0:2,1:1}",
    )
    train(*run, *doubled_at_first, "run_dir=plain")
    assert values("mixed", "train/loss_step") == pytest.approx(values("plain", "train/loss_step"), rel=1e-4)


def test_the_final_test_uses_the_best_weights():
    train(
        *POINTS,
        "+data.test={_target_:toys.Points,size:41,seed:1}",
        "checkpoint.mode=max",
        "trainer.max_epochs=3",
        "run_dir=run",
    )
    assert record("run")["best"]["step"] < 18
    assert record("run")["metrics"]["test/loss"] == max(values("run", "val/loss"))


@pytest.mark.learning
def test_ntasgd_on_the_default_data_triggers_and_beats_a_unigram_model():
    train("optimizer=ntasgd", "run_dir=run")
    data = Pydoc()
    data.prepare()
    counts = data.facts()["token_counts"] + 1
    targets = torch.cat(
        [batch.data["target"].flatten() for batch in data.stream("valid", 0, Shard()).one_pass()]
    )
    unigram = -(counts / counts.sum()).log()[targets[targets >= 0]].mean()
    assert values("run", "optimizer/averaging")[-2] == 1
    assert values("run", "val/ppl")[-1] < unigram.exp() / 3
    assert not Path("run/incidents").exists()
