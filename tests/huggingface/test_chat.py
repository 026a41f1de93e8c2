"""Whole runs of data=chat, on tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import steadytrain
from helpers import (
    SIGNALLER,
    Process,
    assert_same_run,
    command,
    record,
    refused,
    tensorboard_media,
    train,
    two_processes,
    values,
)
from steadytrain.contracts import Shard
from steadytrain.launch.saved_run import SavedRun

pytestmark = pytest.mark.extras

LORA = ("model.lora={r: 2, lora_dropout: 0.1}", "optimizer.lr=0.01", "trainer.max_epochs=2", SIGNALLER)
PLAINLY = (
    "optimizer=sgd",
    "optimizer.lr=0.05",
    "scheduler=constant",
    "trainer.clip_norm=null",
    "trainer.max_epochs=1",
)


def model_inputs(batch):
    return {name: batch.data[name] for name in ("input_ids", "attention_mask", "labels")}


@pytest.mark.parametrize("template", ["chatml", "reasoning"])
def test_the_losses_and_weights_are_those_of_a_plain_loop(template, chats):
    said = train(*chats.tiny(template), *PLAINLY, "data.valid_fraction=0.25", "run_dir=run").err
    assert "own loss and gradients: packing, head." in said and "⟦<think>add</think>" in said
    data, model, losses = SavedRun("run").data, chats.model_of(), []
    data.prepare()
    for batch in data.stream("train", 0, Shard()).one_pass():
        model.zero_grad()
        losses.append(model(**model_inputs(batch)).loss)
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
    assert values("run", "train/loss_step") == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    torch.testing.assert_close(steadytrain.load("run").model.state_dict(), model.state_dict())
    data.eval_batch_size = 100
    (batch,) = data.stream("valid", 0, Shard()).one_pass()
    assert values("run", "val/loss") == pytest.approx([model(**model_inputs(batch)).loss.item()], rel=1e-5)


@pytest.mark.processes
def test_a_run_killed_three_times_ends_with_the_same_bits_and_needs_no_source(chats):
    overrides = (*chats.tiny("reasoning"), *LORA, "checkpoint.every_steps=2", "data.system=Add.")
    overrides += ("trainer.log_samples=2", "trainer.validate_every=4")
    train(*overrides, "run_dir=straight")
    for step in 3, 6, 9:
        Process("train", *overrides, "run_dir=killed", SIGNAL_AT=step, SIGNAL="SIGKILL").wait(-9)
    train(*overrides, "run_dir=killed")
    assert len(record("killed")["resumes"]) == 3
    assert_same_run("straight", "killed")
    media = tensorboard_media("killed")
    assert [len(media[tag]) for tag in ("val/samples", "val/samples_step")] == [2, 3]
    assert media["val/samples"][0][1].count("answer: ") == 2
    assert "Verified" in command("verify", "killed").out
    shutil.rmtree("base"), Path("chats.jsonl").unlink()
    assert json.loads(command("evaluate", "killed").out)["val/loss"] == min(values("killed", "val/loss"))


def test_an_incident_names_the_conversation(chats):
    records = [chats.turns(f"Say {at}", "aaaa") for at in range(200)]
    records[77] = chats.turns("Say more", "Quite another answer, and a long one. " * 3)
    overrides = (
        "data.valid_fraction=0",
        "checkpoint.metric=train/loss",
        "optimizer.lr=0.02",
        "policy.spike.warmup=12",
    )
    train(*chats.tiny("closed", records), *overrides, "trainer.max_epochs=2", "run_dir=run")
    named = [path.read_text() for path in Path("run/incidents").glob("*/batch.txt")]
    assert any("chats.jsonl, line 78: Say more => Quite another" in text for text in named)
    assert "line 78" in "".join(train(f"replay={path}").out for path in Path("run/incidents").glob("step_*"))


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["auto", "fsdp"])
def test_two_processes_give_the_losses_of_one_and_resume_exactly(parallel, chats):
    # The last batch has one conversation, so the second process has none.
    overrides = (
        *chats.tiny("reasoning", chats.sums(23)),
        *LORA,
        "model.lora.lora_dropout=0",
        "trainer.log_samples=1",
    )
    train(*overrides, "run_dir=one")
    overrides += (f"parallel={parallel}",)
    assert "No samples" not in two_processes(*overrides, "run_dir=straight").out
    for tag in "train/loss_step", "val/loss":
        assert values("straight", tag) == pytest.approx(values("one", tag), rel=1e-4)
    two_processes(*overrides, "run_dir=stopped", SIGNAL_AT=3, expect=1)
    two_processes(*overrides, "run_dir=stopped")
    assert_same_run("straight", "stopped")


@pytest.mark.learning
@pytest.mark.parametrize(
    ("template", "lora"), [("chatml", False), (None, False), ("headers", True), (None, True)]
)
def test_generate_gives_the_answer_alone_and_the_export_answers_alike(template, lora, chats):
    import transformers

    taught = {"a?": "one", "What is b?": "two\nlines", "c, then": "three"}
    overrides = chats.tiny(template, [chats.turns(*pair) for pair in taught.items()])
    transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0, eos_token_id=1).save_pretrained(
        "base"
    )
    overrides += ("data.valid_fraction=0", "checkpoint.metric=train/loss", "checkpoint.every_epochs=100")
    overrides += ("model.lora={r: 16, target_modules: all-linear}",) * lora
    train(*overrides, "data.system=Be brief.", "optimizer.lr=0.02", "trainer.max_epochs=100", "run_dir=run")
    assert command("generate", "run", "--prompt", "What is b?").out == "two\nlines\n"

    prompts = [*taught, "Something that it never saw"]
    Path("prompts.txt").write_text("\n\n".join(prompts))
    chats.write([chats.turns(prompt, "not this") for prompt in prompts], "prompts.jsonl")
    printed = command("generate", "run", "--input", "prompts.txt").out
    assert printed == command("generate", "run", "--input", "prompts.jsonl", "--batch-size", "1").out
    answers = {line["prompt"]: line["answer"] for line in map(json.loads, printed.splitlines())}
    assert list(answers.items())[:3] == list(taught.items())
    sampled = [
        command("generate", "run", "--input", "prompts.txt", "--temperature", "3", "--length", "9", *more).out
        for more in ([], ["--batch-size", "3"], ["--seed", "1"])
    ]
    assert sampled[0] == sampled[1] != sampled[2]

    for folder, flags in [("exported", []), *[("merged", ["--merge"])] * lora]:
        command("export", "run", folder, "--format", "hf", *flags)
        pipeline = transformers.pipeline("text-generation", folder)
        for prompt, answer in answers.items():
            assert pipeline(chats.turns(prompt)["messages"])[0]["generated_text"][-1]["content"] == answer
    if lora:
        assert "--merge" in refused("train", *overrides, "model.name=exported")


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("swept", "is_apart"), [("optimizer.lr=0.1,0.01", False), ("data.train_on=answers,all", True)]
)
def test_a_sweep_says_if_its_jobs_count_other_tokens(swept, is_apart, chats):
    result = train("-m", *chats.tiny(), "trainer.max_steps=1", swept, "run_dir=sweep")
    assert ("count other tokens" in result.out + result.err) == is_apart


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("setting", "refused_with", "working"), [("use_dora", [], ["--merge"]), ("lora_bias", ["--merge"], [])]
)
def test_an_export_that_would_be_another_model_is_refused_and_the_other_is_right(
    setting, refused_with, working, chats
):
    import transformers

    train(
        *chats.tiny(),
        f"model.lora={{r: 2, {setting}: true}}",
        "optimizer.lr=0.05",
        "trainer.max_steps=4",
        "run_dir=run",
    )
    assert "--merge" in refused("export", "run", "wrong", "--format", "hf", *refused_with)
    command("export", "run", "right", "--format", "hf", *working)
    tokens, exported = torch.arange(9)[None], transformers.AutoModelForCausalLM.from_pretrained("right")
    torch.testing.assert_close(
        exported(tokens).logits, steadytrain.load("run").model(tokens).logits, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["mixtral", "mamba"])
def test_lora_needs_no_targets(kind, chats):
    train(*chats.tiny(kind=kind), "model.lora={r: 2}", "trainer.max_steps=1", "run_dir=run")
    assert record("run")["status"] == "completed"


@pytest.mark.parametrize(
    "setting",
    [
        "+model.lora.trainable_token_indices=[1,2]",
        "+model.lora.modules_to_save=[norm]",
        "model.dtype=bfloat16",
    ],
)
def test_other_adapters_are_exported_with_their_base(setting, chats):
    lora = "model.lora={r: 2}"
    train(
        *chats.tiny(tie_word_embeddings=True),
        lora,
        setting,
        "optimizer.lr=0.05",
        "trainer.max_steps=2",
        "run_dir=run",
    )
    assert "Wrote the adapter" in command("export", "run", "exported", "--format", "hf").err


def test_a_token_without_an_embedding_is_never_padded_with_and_is_refused_in_the_text(chats):
    overrides = (
        *chats.tiny(vocab_size=264),
        "trainer.max_steps=1",
        "task.shortcuts=false",
        "trainer.log_samples=2",
    )
    (tokenizer := chats.tokenizer(chats.TEMPLATES["chatml"])).add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained("base")
    assert "No samples" not in train(*overrides).err
    assert "resize_token_embeddings(265)" in refused("train", *overrides, "data.system='[PAD]'")


def test_a_users_task_on_a_mixture_of_experts_answers(chats):
    overrides = (*chats.tiny(kind="mixtral", output_router_logits=True), "trainer.max_steps=1", "run_dir=run")
    train(*overrides, "task=custom", "task._target_=chats.AsInTheirDocs")
    Path("prompts.txt").write_text("a\nlonger one\n")
    assert len(command("generate", "run", "--input", "prompts.txt", "--length", "3").out.split("}\n")) == 3


def test_check_finds_nothing(chats):
    said = command("check", *chats.tiny(initializer_range=0.02), "optimizer.lr=0.01").out
    assert "No findings" in said and "does not apply" not in said


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["data.max_length=513"], "at most 512 tokens"),
        (["data.chat_template=absent.jinja"], "does not exist"),
        (["data.group=topic"], "line 1: The record has no field 'topic'"),
        (["data.train_on=answer"], "last_answer"),
        (["model.lora={r: 2}", "model.lora={lora_alpha: 2}"], "write +model.lora="),
        (["task=language"], "does not fit the task"),
    ],
)
def test_what_does_not_fit_is_refused(overrides, said, chats):
    assert said in refused("train", *chats.tiny(), *overrides)
