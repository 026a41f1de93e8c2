import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import toys
from helpers import COMMON, POINTS, command, doc_blocks, lines, record, refused, state, train, values
from steadytrain.boundary.arrays import flatten, join
from steadytrain.data.text.tokenizers import Tokenizer
from steadytrain.errors import UsageError
from steadytrain.models import AWDLSTM, MLP
from steadytrain.tasks.sampling import next_token_probabilities

MARKUP = "<script>alert(1)</script> $x^$"


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """An averaged language model whose text is gone, and whose folder has moved."""
    folder = tmp_path_factory.mktemp("tools")
    (folder / "text").mkdir()
    for split in ("train", "valid", "test"):
        (folder / "text" / f"{split}.txt").write_text(f"one two three {MARKUP} four five\n" * 40)
    model = ("model.embedding_size=16", "model.hidden_size=16", "data.window=10", "data.batch_size=4")
    driven = (
        "+policy=exponential",
        "policy.exponential.target=model.alpha",
        "+policy.ask={_target_:toys.Asker,request:alarm,step:9}",
    )
    train(
        "data=text",
        f"data.path={folder / 'text'}",
        *model,
        *driven,
        "optimizer=asgd",
        "optimizer.start_step=50",
        "optimizer.lr=5",
        "trainer.steps_per_epoch=40",
        "trainer.max_epochs=3",
        *COMMON,
        f"run_dir={folder / 'run'}",
    )
    shutil.rmtree(folder / "text")
    return (folder / "run").rename(folder / "moved")


@pytest.mark.many_runs
def test_evaluate_reproduces_the_logged_numbers(moved):
    best, last, test, raw = (
        json.loads(command("evaluate", moved, *flags).out)
        for flags in ((), ("--checkpoint", "80"), ("--split", "test"), ("--weights", "raw"))
    )
    assert (best["step"], best["val/loss"]) == (record(moved)["best"]["step"], record(moved)["best"]["value"])
    assert last["val/loss"] == values(moved, "val/loss")[1]
    assert test["test/loss"] == record(moved)["metrics"]["test/loss"]
    assert raw["val/loss"] != best["val/loss"]
    assert "only step 120" in refused("evaluate", moved, "--checkpoint", "121")
    assert "from 0 to 120" in refused("evaluate", moved, "--checkpoint", "1.5")
    assert "not a run folder" in refused("evaluate", "nowhere")


def test_export_writes_the_scored_weights(moved):
    command("export", moved, "weights.pt")
    command("export", moved, "weights.safetensors")
    weights = torch.load("weights.pt", weights_only=True)
    AWDLSTM(len(weights["head.bias"]), 16, 16, 2).load_state_dict(weights)
    torch.testing.assert_close(dict(weights), state(moved)["shared"]["averages"], rtol=0, atol=0)
    tied = AWDLSTM(len(weights["head.bias"]), 16, 16, 2)
    assert safetensors.torch.load_model(tied, "weights.safetensors") == (set(), [])
    torch.testing.assert_close(tied.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.many_runs
def test_generate_samples(moved):
    def generate(*flags):
        return command("generate", moved, "--prompt", "one two", *flags).out

    tokenizer = Tokenizer.load(moved / "data" / "text.tokenizer.json")
    model, tokens = AWDLSTM(len(tokenizer), 16, 16, 2).eval(), tokenizer.encode("one two")[0]
    model.load_state_dict(state(moved, record(moved)["best"]["step"])["shared"]["averages"])
    for _ in range(15):
        tokens.append(model(torch.tensor([tokens]))[0, -1].argmax().item())
    assert generate("--temperature", "0", "--length", "15") == tokenizer.decode(tokens) + "\n"
    assert generate("--top-k", "1") == generate("--top-p", "0.01") == generate("--temperature", "0")
    hot = ("--temperature", "5")
    assert generate(*hot, "--seed", "1") == generate(*hot, "--seed", "1") != generate(*hot, "--seed", "2")


def test_top_k_and_top_p():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    assert next_token_probabilities(logits, 1, 2, 1).tolist() == pytest.approx([0, 2 / 3, 0, 1 / 3])
    assert next_token_probabilities(logits, 1, None, 0.8).tolist() == pytest.approx(
        [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]
    )
    assert next_token_probabilities(logits, 0.5, None, 1).tolist() == pytest.approx(
        (2 * logits).softmax(0).tolist()
    )


def test_the_report_is_self_contained_and_text_stays_text(moved):
    assert "Status: completed" in command("report", moved).out
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    Reader().feed((moved / "report.html").read_text())
    assert [tag for tag, _ in tags if tag in ("script", "link")] == ["script"] * 3  # data, Plotly, page.js
    sources = {attributes.get("alt"): attributes["src"] for _, attributes in tags if "src" in attributes}
    assert sources["The loss around the incident"].startswith("data:image/png") and len(sources) == 1
    assert {"Loss", "Learning rate", "policy/exponential"} <= set(texts)
    assert any(MARKUP in text for text in texts)


def test_a_driven_attribute_is_part_of_the_score():
    base = [one for one in POINTS if not one.startswith("model.")]
    driven = ("+policy=switch", "policy.switch.target=task.gain", "policy.switch.epoch_to_value={1:3}")
    train(
        *base,
        "model=custom",
        "model._target_=toys.Slope",
        "task=language",
        "task._target_=toys.SlopeTask",
        *driven,
        "+policy=arrays",
        "run_dir=run",
    )
    assert (
        json.loads(command("evaluate", "run", "--checkpoint", "last").out)["val/loss"]
        == values("run", "val/loss")[1]
    )
    saved = dict(np.load("run/arrays/valid/step_000000012.npz"))
    assert np.array_equal(saved["nested/0/x"], toys.Points(41, 1).points)
    assert (saved["count"].tolist(), saved["ragged"].shape) == ([16, 16, 9], (41, 16))
    assert saved["ragged"].sum(1).tolist() == saved["ragged/lengths"].tolist() == [16] * 32 + [9] * 9


def test_colliding_array_names_are_an_error():
    with pytest.raises(UsageError, match="a/b"):
        flatten({"a": {"b": 1}, "a/b": 2})
    with pytest.raises(UsageError, match="a/lengths"):
        join([flatten({"a": np.ones((1, size)), "a/lengths": 1}) for size in (1, 2)])


RECALL = (
    "+metrics.recall={function:toys.recall,output:{guess:prediction},batch:{truth:target},kwargs:{label:1}}"
)


def test_a_custom_metric_is_of_the_whole_split_and_can_choose_the_best():
    train(*POINTS, RECALL, "checkpoint.metric=val/recall", "checkpoint.mode=max", "run_dir=run")
    command("export", "run", "weights.pt")
    model, data = MLP(4, 3, 16), toys.Points(41, 1)
    model.load_state_dict(torch.load("weights.pt"))
    expected = (model(data.points).argmax(1)[data.labels == 1] == 1).float().mean().item()
    assert (
        record("run")["best"]["value"]
        == max(line["val/recall"] for line in lines("run", "epoch"))
        == pytest.approx(expected)
    )
    result = command("evaluate", "run", "--trust", "--save-arrays")
    assert "logits: float32 [41, 3]" in result.err
    assert np.load(next(Path("run/arrays/valid").iterdir()))["sample_index"].tolist() == list(range(41))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("metrics.recall.function=math.pi", "not callable"),
        ("+metrics.recall.batch.guess=input", "'guess' is given twice"),
        ("+metrics.recall.batch={1:input}", "as strings"),
        ("metrics.recall.output.guess=predicton", "Did you mean 'prediction'"),
        ("~metrics.recall.kwargs", "label"),
    ],
)
def test_a_bad_metric_is_refused_at_start_up(change, message):
    assert message in refused("train", *POINTS, RECALL, change)


def test_the_manuals_recurrent_model_trains_and_generates_with_its_state(monkeypatch):
    (source,) = (text for language, text in doc_blocks("text.md") if language == "python")
    Path("recurrent.py").write_text(source)
    Path("text.txt").write_text("a x b x " * 300)  # what follows x depends on the word before it
    monkeypatch.syspath_prepend(".")
    model = ("model=custom", "model._target_=recurrent.Recurrent", "optimizer.lr=0.03")
    train("data=text", "data.path=text.txt", "data.window=8", *model, *COMMON, "run_dir=run")
    text = command(
        "generate", "run", "--prompt", "a x b x " * 3 + "a", "--length", "8", "--temperature", "0"
    ).out
    assert text.split() == ["a", "x", "b", "x"] * 5 + ["a"]
