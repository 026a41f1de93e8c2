"""model=hf: tiny models built from a config and, from the Hub, published ones."""

import csv
import io
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import steadytrain
from faults import without_a_network
from helpers import (
    COMMON,
    SIGNALLED,
    SIGNALLER,
    Process,
    assert_same_run,
    checkpoint,
    command,
    record,
    refused,
    tensorboard_media,
    train,
    two_processes,
    values,
    wait_until,
)
from steadytrain.contracts import Shard
from steadytrain.launch.saved_run import SavedRun
from steadytrain.tensors import map_tensors

pytestmark = pytest.mark.extras

LORA = "model.lora={r: 2}"
SHORT = (*COMMON, SIGNALLER, "trainer.max_epochs=2", "optimizer.lr=0.01")
HEADS = {
    "gpt2": "AutoModelForCausalLM",
    "t5": "AutoModelForSeq2SeqLM",
    "distilbert": "AutoModelForSequenceClassification",
    "resnet": "AutoModelForImageClassification",
}


def tiny(kind):
    import pretrained  # transformers takes seconds to import, which only these tests should pay

    return pretrained.tiny(kind)


def assert_exports_give_the_runs_outputs(run, kind, base=None):
    """`base` names the model that an adapter goes on."""
    import peft
    import transformers

    saved, head = SavedRun(run), getattr(transformers, HEADS[kind])
    saved.check_split("valid")
    batch = next(saved.data.stream("valid", 0, Shard())).data
    inputs = {
        "gpt2": lambda: {"input_ids": batch["input"]},
        "t5": lambda: {"input_ids": batch["source"], "decoder_input_ids": batch["target"]},
        "distilbert": lambda: {name: batch[name] for name in ("input_ids", "attention_mask")},
        "resnet": lambda: {"pixel_values": batch[0]},
    }[kind]()
    expected = steadytrain.load(run).model(**inputs).logits

    command("export", run, "whole", "--format", "hf", *(["--merge"] if base else []))
    model, report = head.from_pretrained("whole", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-3 if base else 1e-5)
    (transformers.AutoImageProcessor if kind == "resnet" else transformers.AutoTokenizer).from_pretrained(
        "whole"
    )
    if classes := saved.data.facts().get("class_names"):
        assert list(model.config.id2label.values()) == classes
    if base:
        command("export", run, "adapter", "--format", "hf")
        config = transformers.AutoConfig.from_pretrained("adapter/base")
        fresh = head.from_pretrained(base, config=config, ignore_mismatched_sizes=True)
        assert not torch.allclose(fresh(**inputs).logits, expected, atol=1e-3)
        torch.testing.assert_close(
            peft.PeftModel.from_pretrained(fresh, "adapter")(**inputs).logits, expected, rtol=1e-4, atol=1e-4
        )


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("gpt2", True),
        ("distilbert", True),
        ("t5", False),
        ("resnet", True),
        ("gpt2", False),
        ("t5", True),
        ("distilbert", False),
        ("resnet", False),
    ],
)
def test_it_trains_resumes_without_its_source_and_exports(kind, lora, monkeypatch):
    overrides = (*tiny(kind), *SHORT, *[LORA] * lora, "trainer.log_samples=1")
    assert "Changed in training" not in train(*overrides, "run_dir=straight").err
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "3")
        train(*overrides, "run_dir=stopped", expect=SIGNALLED)
    shutil.move(kind, "elsewhere")
    train("resume=stopped")
    assert_same_run("straight", "stopped")
    assert ("val/samples" in tensorboard_media("stopped")) == (kind in ("gpt2", "t5"))
    assert_exports_give_the_runs_outputs("stopped", kind, "elsewhere" if lora else None)


@pytest.mark.many_runs
def test_the_losses_are_the_models_own_and_generate_is_its_greedy_search():
    import transformers

    train(*tiny("t5"), *SHORT, "trainer.max_epochs=1", "data.source_prefix='a '", "run_dir=run")
    model, tokenizer = steadytrain.load("run").model, transformers.AutoTokenizer.from_pretrained("t5")
    targets = Path("run/data/valid.target.txt").read_text().splitlines()
    sources = [" ".join(line.split()[::-1]) for line in targets]
    batch = tokenizer(
        [f"a {line}" for line in sources], text_target=targets, padding=True, return_tensors="pt"
    )
    batch["labels"] = batch.labels.masked_fill(batch.labels == 0, -100)
    assert values("run", "val/loss") == pytest.approx([model(**batch).loss.item()], rel=1e-5)
    prompt = tokenizer(f"a {sources[0]}", return_tensors="pt")
    greedy = model.generate(**prompt, max_new_tokens=2 * prompt.input_ids.shape[1] + 10)
    assert (
        command("generate", "run", "--prompt", sources[0]).out
        == tokenizer.decode(greedy[0], skip_special_tokens=True) + "\n"
    )

    train(*tiny("gpt2"), *SHORT, "trainer.max_epochs=1", "run_dir=language")
    model, tokens = (
        steadytrain.load("language").model,
        tokenizer("the cat", add_special_tokens=False).input_ids,
    )
    for _ in range(10):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    assert (
        command("generate", "language", "--prompt", "the cat", "--temperature", "0", "--length", "10").out
        == tokenizer.decode(tokens) + "\n"
    )
    assert (
        len(command("generate", "language", "--prompt", "a", "--top-k", "3", "--length", "40").out.split())
        == 41
    )


def test_texts_are_bucketed_cut_and_predicted():
    said = train(*tiny("distilbert"), *SHORT, "run_dir=run").err
    assert "reach data.max_length" in said
    assert "New: classifier, pre_classifier" in said
    rows = list(csv.DictReader(io.StringIO(command("predict", "run", "run/data/valid.parquet").out)))
    likelihoods = torch.tensor([float(row[f"probability_{row['animal']}"]) for row in rows])
    assert -likelihoods.log().mean().item() == pytest.approx(min(values("run", "val/loss")), rel=1e-4)
    data = SavedRun("run").data
    data.prepare()
    lengths = [batch.data["attention_mask"].sum(1) for batch in data.stream("train", 0, Shard()).one_pass()]
    ranges = sorted((one.min(), one.max()) for one in lengths)
    assert all(ranges[at][1] <= ranges[at + 1][0] for at in range(len(ranges) - 1))


@pytest.mark.many_runs
def test_a_head_keeps_its_classes_in_their_order_and_starts_anew_for_others():
    import transformers

    overrides = (*tiny("distilbert"), *COMMON, "trainer.max_epochs=1", "optimizer.lr=1e-12")
    tokenizer, kind = (
        transformers.AutoTokenizer.from_pretrained("distilbert"),
        transformers.AutoModelForSequenceClassification,
    )
    model = kind.from_pretrained("distilbert", id2label={0: "OTHER", 1: "CAT"})
    model.classifier.bias.data[1] = 2
    model.save_pretrained("distilbert")
    train(*overrides, "run_dir=run")
    row = next(csv.DictReader(io.StringIO(command("predict", "run", "table.csv").out)))
    expected = model(**tokenizer(row["text"], truncation=True, max_length=8, return_tensors="pt")).logits
    assert float(row["probability_cat"]) == pytest.approx(expected.softmax(1)[0, 1].item(), abs=1e-5)
    Path("table.csv").write_text(Path("table.csv").read_text().replace(",other", ",dog"))
    assert "New: classifier." in train(*overrides, "run_dir=other").err
    head = steadytrain.load("other").model
    assert head.classifier.bias.abs().max() < 0.3  # and not the 2 of a class that is gone
    torch.testing.assert_close(head.pre_classifier.weight, model.pre_classifier.weight)


def test_a_size_that_the_model_cannot_take_is_refused():
    import transformers

    overrides = tiny("resnet")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(
        "resnet"
    )
    assert "data.size: this model cannot take 32" in refused("train", *overrides, "data.size=32")


def test_a_users_task_may_pass_a_batch_encoding_and_return_a_model_output():
    import pretrained

    torch.manual_seed(0)
    model, texts = pretrained.CONFIGS["gpt2"]().eval(), pretrained.sentences(20)
    overrides = (
        "data.collate=pretrained.collate",
        "data.batch_size=6",
        "trainer.max_epochs=1",
        *COMMON,
        "run_dir=run",
    )
    run = steadytrain.fit(*overrides, model=model, train=texts, valid=texts, task=pretrained.AsInTheirDocs())
    batch = pretrained.collate(texts)
    expected = F.cross_entropy(
        model(batch.input_ids).logits[:, :-1].flatten(0, 1), batch.labels[:, 1:].flatten()
    )
    assert run.metrics["val/loss"] == pytest.approx(expected.item(), rel=1e-5)
    moved = map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert (type(moved), moved.input_ids.is_meta, batch.input_ids.is_meta) == (type(batch), True, False)


@pytest.mark.parametrize(
    ("kind", "overrides", "said"),
    [
        ("gpt2", ["model.name=null"], "model.name is missing"),
        ("gpt2", ["model.name=distilbert"], "sees later tokens"),
        ("gpt2", ["model.lora={rank: 2}"], "Unknown key model.lora.rank"),
        ("gpt2", ["model.lora={target_modules: [nothing]}"], "model.lora"),
        ("gpt2", ["model.config={n_embd: 8}"], "would start at random"),
        ("gpt2", ["model.config={droput: 0}"], "Unknown key model.config.droput"),
        ("gpt2", ["data.window=17"], "at most 16 tokens"),
        ("gpt2", ["data.level=char"], "brings its tokenizer"),
        ("t5", ["model.name=gpt2"], "does not fit AutoModelForSeq2SeqLM"),
        ("distilbert", ["data.text=null"], "data.text"),
        ("resnet", ["model.name=gpt2"], "image processor"),
    ],
)
def test_what_does_not_fit_is_refused(kind, overrides, said):
    tiny("gpt2"), tiny("distilbert")
    assert said in refused("train", *tiny(kind), *overrides)


def test_an_adapter_whose_base_has_changed_must_be_merged():
    train(
        *tiny("gpt2"),
        *SHORT,
        LORA,
        "+policy=freeze",
        "policy.freeze.match=*wpe*",
        "policy.freeze.until_epoch=1",
        "run_dir=run",
    )
    assert "Add --merge" in refused("export", "run", "adapter", "--format", "hf", "--checkpoint", "last")
    assert not Path("adapter").exists()
    assert "not empty" in refused("export", "run", "gpt2", "--format", "hf")


@pytest.mark.many_runs
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_weight_is_not_merged_and_its_export_has_the_changed_config():
    import peft
    import transformers

    changes = (
        "model.lora={r: 2, target_modules: [c_attn, lm_head]}",
        "model.config={activation_function: tanh}",
    )
    train(*tiny("gpt2"), *SHORT, *changes, "run_dir=run")
    assert "lm_head has an adapter, and shares" in refused("export", "run", "a", "--format", "hf", "--merge")
    command("export", "run", "adapter", "--format", "hf")
    config = transformers.AutoConfig.from_pretrained("adapter/base")
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt2", config=config)
    exported, tokens = peft.PeftModel.from_pretrained(base, "adapter"), torch.arange(8)[None]
    torch.testing.assert_close(exported(tokens).logits, steadytrain.load("run").model(tokens).logits)


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["auto", "fsdp"])
def test_lora_on_two_processes_resumes_exactly(parallel):
    overrides = (*tiny("gpt2"), *SHORT, LORA, f"parallel={parallel}", "trainer.log_samples=1")
    assert "No samples" not in two_processes(*overrides, "run_dir=straight").out
    two_processes(*overrides, "run_dir=stopped", SIGNAL_AT=3, expect=1)
    two_processes(*overrides, "run_dir=stopped")
    assert_same_run("straight", "stopped")


@pytest.mark.network
@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "name", "more"),
    [
        ("gpt2", "distilbert/distilgpt2", ["model.lora={r: 8}"]),
        ("distilbert", "distilbert/distilbert-base-uncased", []),
        ("t5", "google-t5/t5-small", []),
        ("resnet", "microsoft/resnet-50", ["data.size=64"]),
    ],
)
def test_a_published_model_is_killed_resumed_offline_and_exported(kind, name, more):
    import pretrained

    overrides = (*pretrained.write_data(kind), "model=hf", f"model.name={name}", *more, *COMMON, SIGNALLER)
    overrides += (
        "trainer.max_steps=4",
        "checkpoint.every_steps=2",
        "checkpoint.keep_last=1",
        "trainer.validation_batches=1",
    )
    train(*overrides, "run_dir=straight")
    assert len(record("straight")["provenance"]["pretrained"]["revision"]) == 40
    process = Process("train", *overrides, "run_dir=killed", HOLD_AT=3)
    wait_until(lambda: any(Path().glob("holding-*")))
    process.kill()
    Process("train", "resume=killed", prepare=without_a_network, HF_HOME="empty", HF_HUB_CACHE="empty").wait(
        0
    )
    assert_same_run("straight", "killed")
    shutil.rmtree("straight")
    if kind == "gpt2":
        assert (
            sum(file.stat().st_size for file in checkpoint("killed").iterdir()) < 4 * 147_456 * 3.3
        )  # with Adam's two moments
        assert (
            len(command("generate", "killed", "--prompt", "The cat", "--length", "8").out)
            > len("The cat") + 8
        )
    assert_exports_give_the_runs_outputs("killed", kind, name if kind == "gpt2" else None)
    for folder in ("killed", "whole"):  # pytest keeps its last folders, and these are large
        shutil.rmtree(folder)
