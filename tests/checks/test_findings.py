"""Each finding of `steadytrain check`, on planted bugs; and none on what is healthy."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from checks.planted import CountsRows
from helpers import COMMON, DATES, OWN, command, refused
from steadytrain.checks import bench

NAMES = {
    *("resume", "batch-mixing", "future-leak", "split-overlap"),
    *("unused-parameters", "cannot-overfit", "initial-loss"),
}


def planted(model="Plain", task=None, base=(*OWN, "optimizer.lr=0.03")):
    own_task = ["task=custom", f"task._target_=checks.planted.{task}"] if task else []
    return (*base, f"model._target_=checks.planted.{model}", *own_task)


def language(model, task=None):
    words = np.random.default_rng(0).choice(list("abcdefgh"), (60, 30))
    Path("corpus.txt").write_text("".join(" ".join(line) + "\n" for line in words))
    data = ("data=text", "data.path=corpus.txt", "data.batch_size=4", "data.window=6")
    return planted(model, task, (*data, "model=custom", "optimizer.lr=0.03", *COMMON))


def findings(*overrides):
    """The text under each heading."""
    parts = re.findall(r"^([a-z-]+):\n((?:  .*\n)+)", command("check", *overrides, expect=4).out, re.M)
    return {name: " ".join(text.split()) for name, text in parts}


def verdicts(*overrides):
    """Of a check without findings: by name, the verdict and its text."""
    result = command("check", *overrides, expect=None)
    assert (result.code, result.out.splitlines()[-1:]) == (0, ["No findings."]), result.out + result.err
    lines = re.findall(r"^(ok|does not apply) +([a-z-]+): (.*)", result.out, re.M)
    assert {name for _, name, _ in lines} == NAMES
    return {name: (verdict, text) for verdict, name, text in lines}


def passed(*overrides):
    return {name for name, (verdict, _) in verdicts(*overrides).items() if verdict == "ok"}


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("name", "overrides", "place"),
    [
        ("resume", planted("WarmsUp"), "does not restore: checks.planted.WarmsUp.calls."),
        ("batch-mixing", planted("WrongReshape"), "on the way into model.head (Linear)"),
        ("batch-mixing", planted("SoftmaxOverBatch"), "in model.gate (Softmax)"),
        ("unused-parameters", planted("SkipsLayer"), "steps: extra.weight, extra.bias."),
        ("unused-parameters", planted("Detaches"), "steps: body.weight, body.bias."),
        ("unused-parameters", planted("PlainList"), "finds them: blocks[0].weight, blocks[0].bias."),
        ("cannot-overfit", planted(task="WrongSign"), "the fault is in the model or the task"),
        ("cannot-overfit", (*planted(), "optimizer.lr=1e-9"), "Look at optimizer.lr (1e-09)"),
        ("cannot-overfit", planted("IgnoresInput"), "in the model or the task"),
        ("initial-loss", planted(task="CountsBatches"), "The loss of CountsBatches.step is"),
        ("batch-mixing", planted("WrongReshape", "PlainTask"), "on the way into model.head (Linear)"),
        ("initial-loss", planted("LargeHead"), "3 classes is 1.1. The model's last layer"),
    ],
)
def test_a_planted_bug_is_the_only_finding(name, overrides, place):
    found = findings(*overrides)
    assert list(found) == [name]
    assert place in found[name]


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("model", "task", "place"),
    [
        ("PadsBothSides", None, "in model.convolution (Conv1d)"),
        ("MasksOnlyInEval", None, "In training mode only"),
        ("Unmasked", None, "in model.attention (MultiheadAttention)"),
        ("Unmasked", "NextToken", "in model.attention (MultiheadAttention)"),
    ],
)
def test_future_leak(model, task, place):
    found = findings(*language(model, task))
    assert list(found) == ["future-leak"]
    assert place in found["future-leak"]


@pytest.mark.many_runs
@pytest.mark.parametrize("jitter", [0.0, 0.1])
def test_overlap_of_datasets_shows_through_augmentation(jitter):
    others = [one for one in planted() if not one.startswith("+data.valid")]
    valid = f"+data.valid={{_target_:checks.planted.Borrows,jitter:{jitter}}}"
    found = findings(*others, valid, f"+data.train.jitter={jitter}")
    assert list(found) == ["split-overlap"]
    assert "5 of the 41 samples in valid (12.20%)" in found["split-overlap"]
    assert "valid[36] is train[30]" in found["split-overlap"]


@pytest.mark.many_runs
def test_overlap_that_an_augmentation_may_hide_is_not_called_absent():
    others = [one for one in planted() if not one.startswith("+data.valid")]
    told = verdicts(*others, "+data.valid._target_=checks.planted.Borrows", "+data.train.jitter=0.1")
    verdict, text = told["split-overlap"]
    assert verdict == "does not apply" and "with the augmentation off" in text


@pytest.mark.many_runs
def test_overlap_of_tables():
    rows = [f"{one:.4f},{'ab'[int(one > 0)]}\n" for one in np.random.default_rng(0).normal(size=50)]
    Path("table").mkdir()
    Path("table/train.csv").write_text("x,y\n" + "".join(rows[:42]))
    Path("table/valid.csv").write_text("x,y\n" + "".join(rows[40:]))
    found = findings("data=table", "data.path=table", "data.target=y", "optimizer.lr=0.03", *COMMON)
    assert list(found) == ["split-overlap"]
    assert re.search(
        r"2 of the 10 \w+ in valid \(20.00%\).*valid\[0\] is train\[40\]", found["split-overlap"]
    )


@pytest.mark.corpora
def test_sentences_that_the_penn_treebank_repeats_are_reported_with_their_share(corpora):
    def long_lines(split):
        text = next((corpora / "ptb").glob(f"*{split}*")).read_text()
        return [line.strip() for line in text.splitlines() if len(line.strip()) >= 40]

    found, seen = findings("experiment=ptb_fast", f"data.path={corpora / 'ptb'}"), set(long_lines("train"))
    assert list(found) == ["split-overlap"]
    for split in ("valid", "test"):
        held_out = long_lines(split)
        repeats = sum(line in seen for line in held_out)
        told = f"{repeats} of the {len(held_out):,} lines of 40 characters or more in {split}"
        assert f"{told} ({repeats / len(held_out):.2%})" in found["split-overlap"]


def images(folder, seeds):
    for seed in seeds:
        path = Path(folder, "ab"[seed % 2], f"{seed}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path)
    return ("data=image_folder", "data.path=images", "model=mlp", "optimizer.lr=0.003", *COMMON)


@pytest.mark.many_runs
def test_overlap_of_images_names_the_files():
    images("images/train", range(12))
    text = findings(*images("images/valid", range(11, 15)))["split-overlap"]
    assert "1 of the 4 " in text
    assert "valid[valid/b/11.png] is train[train/b/11.png]" in text


@pytest.mark.many_runs
def test_images_that_are_cut_from_train_do_not_overlap():
    verdict, text = verdicts(*images("images", range(20)))["split-overlap"]
    assert verdict == "ok"
    assert "the 4 in valid is among the 16 training" in text


@pytest.mark.many_runs
def test_a_healthy_model_passes_and_nothing_is_written():
    told = verdicts(*planted("Healthy"), "run_dir=run")
    assert told.pop("future-leak")[0] == "does not apply"
    assert {verdict for verdict, _ in told.values()} == {"ok"}
    assert list(Path().iterdir()) == []


@pytest.mark.many_runs
@pytest.mark.parametrize("task", [None, "NextToken"])
def test_a_causal_model_passes(task):
    assert passed(*language("Causal", task)) == NAMES


@pytest.mark.many_runs
def test_a_model_that_changes_with_each_pass_is_not_said_to_leak():
    verdict, text = verdicts(*language("Restless"))["future-leak"]
    assert verdict == "ok" and "In training mode, the same batch and seed give another loss" in text


@pytest.mark.many_runs
def test_a_large_language_model_is_checked_on_small_batches(monkeypatch):
    monkeypatch.setattr(bench, "_MOST_WORK", 1000)
    result = command("check", *language("Causal", "CountsRows"), "data.batch_size=8")
    assert result.err.count("the checks take batches of 4") == 1
    assert max(CountsRows.seen) == 4


@pytest.mark.many_runs
def test_checks_that_do_not_apply_say_why():
    others = [one for one in planted(task="Squares") if not one.startswith("+data.valid")]
    told = verdicts(*others, "data.batch_size=1", "trainer.validate=false", "checkpoint.metric=train/loss")
    assert told["batch-mixing"] == ("does not apply", "a batch has only one sample")
    assert told["split-overlap"] == ("does not apply", "the data has no held-out split")
    assert told["initial-loss"][0] == "does not apply"
    assert "not a cross-entropy" in told["initial-loss"][1]


@pytest.mark.many_runs
def test_config_dir():
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/skips.yaml").write_text("_target_: checks.planted.SkipsLayer\n")
    others = [one for one in OWN if one != "model=custom"]
    found = findings("--config-dir", "mine", *others, "model=skips", "optimizer.lr=0.03")
    assert "extra.weight" in found["unused-parameters"]


@pytest.mark.parametrize(
    ("word", "told"),
    [("-m", "not '-m'"), ("saved_code=true", "not take saved_code"), ("--config-dir", "needs a value")],
)
def test_what_is_not_one_new_run_is_refused(word, told):
    assert told in refused("check", word)


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "overrides", [("experiment=smoke",), ("data=spirals",), (*DATES, "optimizer=muon", "task.beam=2")]
)
def test_shipped_examples_give_no_false_finding(overrides):
    assert passed(*overrides) >= NAMES - {"future-leak"}
