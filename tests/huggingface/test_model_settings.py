"""Models whose own files say something that a run must heed, or overrule."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch

import steadytrain
from helpers import COMMON, Process, command, tensorboard_media, train
from steadytrain.contracts import Shard
from steadytrain.launch.saved_run import SavedRun

pytestmark = pytest.mark.extras

SHORT = (*COMMON, "trainer.max_epochs=1")


@pytest.fixture
def pretrained():
    return pytest.importorskip("pretrained")


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def predicted(*words):
    return [
        float(row["probability_cat"]) for row in csv.DictReader(io.StringIO(command("predict", *words).out))
    ]


@pytest.mark.processes
def test_a_models_own_max_new_tokens_has_no_say(pretrained):
    overrides = (*pretrained.tiny("gpt2"), *SHORT, "trainer.log_samples=1")
    train(*overrides, "run_dir=plain")
    edit("gpt2/generation_config.json", max_new_tokens=2048, min_new_tokens=400)
    Process("train", *overrides, "run_dir=run").wait(0)
    assert tensorboard_media("run")["val/samples"] == tensorboard_media("plain")["val/samples"]
    for seed in range(3):
        words = ("--length", 3, "--seed", seed, "--prompt", "the cat")
        assert command("generate", "run", *words).out == command("generate", "plain", *words).out


def test_nor_does_it_cut_a_translation_short(pretrained):
    overrides = (*pretrained.tiny("t5"), *SHORT, "optimizer.lr=1e-9")
    edit("t5/generation_config.json", max_new_tokens=1, suppress_tokens=[0, 1, 2, 14, 15])
    train(*overrides, "run_dir=run")
    assert len(command("generate", "run", "--prompt", "the cat sees a dog").out.split()) > 5


def test_a_causal_classifier_scores_a_text_alike_in_any_batch(pretrained):
    pretrained.tiny("gpt2")
    edit("gpt2/config.json", pad_token_id=0)
    tokenizer = pretrained.tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained("gpt2")
    train(*pretrained.write_data("distilbert"), "model=hf", "model.name=gpt2", *SHORT, "run_dir=run")
    header, *rows = Path("table.csv").read_text().splitlines()
    shortest = min(rows[:8], key=len)
    Path("one.csv").write_text(f"{header}\n{shortest}\n")
    assert predicted("run", "one.csv")[0] == pytest.approx(
        predicted("run", "table.csv")[rows.index(shortest)], abs=1e-5
    )


def test_each_document_and_each_prompt_begins_as_the_tokenizer_begins_it(pretrained):
    from tokenizers import processors

    pretrained.tiny("gpt2")
    tokenizer = pretrained.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = ("<s>", tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[start]
    )
    tokenizer.save_pretrained("gpt2")
    texts = pretrained.sentences(40)
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    data = ("data=text", "data.path=texts.jsonl", "data.window=8", "data.batch_size=1", "data.shuffle=false")
    train(*data, "model=hf", "model.name=gpt2", *SHORT, "run_dir=run")
    saved = SavedRun("run")
    saved.data.prepare()
    stream = saved.data.stream("train", 0, Shard())
    expected = [token for text in texts for token in (*tokenizer(text).input_ids, tokenizer.eos_token_id)]
    assert [token for _ in range(5) for token in next(stream).data["input"][0].tolist()] == expected[:40]
    for prompt in "the cat", "":
        assert saved.task.tokenizer.encode(prompt)[0] == tokenizer(prompt).input_ids


@pytest.mark.many_runs
def test_an_export_cuts_texts_where_predict_does(pretrained):
    import transformers

    overrides = (*pretrained.tiny("distilbert"), *SHORT, "optimizer.lr=0.03")
    train(*overrides, "data.max_length=4", "run_dir=run")
    command("export", "run", "exported", "--format", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    batch = tokenizer(pretrained.sentences(40), truncation=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        theirs = model(**batch).logits.softmax(1)[:, model.config.label2id["cat"]]
    assert batch.input_ids.shape[1] == 4
    assert theirs.tolist() == pytest.approx(predicted("run", "table.csv"), abs=1e-5)
    # The cut is the run's, and no limit of the model's.
    assert steadytrain.fit(*overrides, "model.name=exported", "data.max_length=8").status == "completed"


@pytest.mark.many_runs
@pytest.mark.parametrize("lora", [(), ("model.lora={r: 2}",)])
def test_a_regressions_export_and_model_predict_in_the_targets_units(pretrained, lora):
    import transformers

    overrides, texts = (*pretrained.tiny("distilbert"), *SHORT, "task=regression"), pretrained.sentences(40)
    Path("table.csv").write_text(
        "text,animal\n" + "".join(f"{text},{300_000 + 999 * len(text)}\n" for text in texts)
    )
    run = steadytrain.fit(*overrides, *lora, "run_dir=run")
    command("export", "run", "exported", "--format", "hf", *["--merge"] * len(lora))
    ours = [
        float(row["prediction"])
        for row in csv.DictReader(io.StringIO(command("predict", "run", "table.csv").out))
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    batch = tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
    for model in run.model, transformers.AutoModelForSequenceClassification.from_pretrained("exported"):
        assert model(**batch).logits.flatten().tolist() == pytest.approx(ours, rel=1e-6)
    assert steadytrain.fit(*overrides, "model.name=exported").metrics["val/rmse"] < 20_000
