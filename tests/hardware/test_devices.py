"""What an accelerator changes, as far as tests/pretend.py can show it. tests/test_gpu.py is for a real one."""

import json
from pathlib import Path

import pytest
import torch

import pretend
import steadytrain
from helpers import (
    COMMON,
    DATES,
    LANGUAGE,
    OWN,
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    command,
    record,
    refused,
    train,
    two_processes,
    values,
)
from on_device import OWN_CODE, ROLLING_BACK, SHORT, STATEFUL
from steadytrain.errors import UsageError
from steadytrain.hardware.devices import choose_device
from toys import draw_bars

ON_DEVICE = ("trainer.device=cuda", "+policy.waits._target_=pretend.Waits", SIGNALLER)
TABLE = ("data=table", "data.path=table.csv", "data.batch_size=8", "model.dropout=0.1", *COMMON)
# Each kind of task, with the tool that predicts for it.
TASKS = {
    "classification": ((*TABLE, "data.target=kind", "+policy=ema"), ("predict", "run", "table.csv")),
    "regression": ((*TABLE, "data.target=size", "task=regression"), ("predict", "run", "table.csv")),
    "images": (
        (
            "data=image_folder",
            "data.path=bars",
            "data.batch_size=4",
            "model.stages=1",
            "optimizer=muon",
            *COMMON,
        ),
        ("predict", "run", "bars"),
    ),
    "language": (
        (*LANGUAGE, "optimizer=asgd", "trainer.log_samples=1"),
        ("generate", "run", "--prompt", "a class", "--length", "5"),
    ),
    "translation": (
        (*DATES, "data.held_out_size=4"),
        ("generate", "run", "--prompt", "3 May 2001", "--beam", "2", "--length-penalty", "3"),
    ),
}


def on_device(*words, expect=0, **environment):
    process = Process(*words, prepare=pretend.install, **environment)
    process.wait(expect)
    return process.output


def stop_and_resume_on_device(*overrides):
    on_device("train", *overrides, *ON_DEVICE, "run_dir=run")
    on_device("train", *overrides, *ON_DEVICE, "until=7", "run_dir=stopped")
    on_device("train", "resume=stopped")
    assert record("run")["provenance"]["device"] == "gpu"
    assert_same_run("run", "stopped")


@pytest.mark.processes
@pytest.mark.parametrize("kind", TASKS)
def test_each_task_trains_rolls_back_resumes_and_predicts_with_one_wait_a_step(kind):
    Path("table.csv").write_text(
        "a,size,kind\n" + "".join(f"{at % 7},{at / 3},{'xyz'[at % 3]}\n" for at in range(60))
    )
    draw_bars("bars", 8)
    overrides, predicting = TASKS[kind]
    stop_and_resume_on_device(*overrides, *SHORT, *ROLLING_BACK)
    assert len(values("run", "train/skipped_step")) == 2
    assert values("run", "time/waits_step") == [1] * 6
    on_host = json.loads(command("evaluate", "run", "--device", "cpu").out)
    assert on_host["val/loss"] == pytest.approx(record("run")["best"]["value"], rel=1e-5)
    answer = command(*predicting, "--device", "cpu").out
    assert answer.strip()
    assert answer.replace("\r", "") in on_device(*predicting, "--device", "cuda")


@pytest.mark.extras
@pytest.mark.processes
def test_packed_conversations_give_the_cpus_losses_and_answers(chats):
    run = (*chats.tiny("reasoning"), *SHORT, "model.lora={r: 2}", "trainer.log_samples=1")
    train(*run, "run_dir=cpu")
    said = on_device("train", *run, *ON_DEVICE, "run_dir=run")
    assert "packing, head" in said and "No samples" not in said
    assert values("run", "val/loss") == pytest.approx(values("cpu", "val/loss"), rel=1e-5)
    asking = ("generate", "run", "--prompt", "1 + 1?", "--length", "5", "--top-k", "3")
    assert command(*asking, "--device", "cpu").out in on_device(*asking, "--device", "cuda")


@pytest.mark.processes
def test_a_users_batches_and_tensors_are_where_they_belong_and_cudnns_dropout_resumes():
    stop_and_resume_on_device(*OWN_CODE, "+model.dropout=0.5", *STATEFUL, *ROLLING_BACK)
    assert "bit-identical" in on_device("train", "replay=run/incidents/step_000000005")
    assert f'"val/loss": {record("run")["best"]["value"]}' in on_device("evaluate", "run")


@pytest.mark.processes
def test_the_device_follows_the_cpu_and_bfloat16_keeps_an_lstm_from_float16():
    train(*OWN_CODE, "run_dir=cpu")
    for precision in "fp32", "bf16", "fp16":  # on this device, autocast changes nothing but the LSTM
        on_device("train", *OWN_CODE, *ON_DEVICE, f"trainer.precision={precision}", f"run_dir={precision}")
    losses = values("fp32", "train/loss_step")
    assert losses == pytest.approx(values("cpu", "train/loss_step"), rel=1e-5)
    assert values("bf16", "train/loss_step") == losses != values("fp16", "train/loss_step")


@pytest.mark.processes
def test_a_run_moves_from_the_cpu_to_the_device_and_back():
    run = (*OWN_CODE, "+model.remembers=false", "+task.remembers=false")
    train(*run, "run_dir=cpu")
    train(*run, "until=3", "run_dir=moved")
    assert "Not the same device" in on_device("train", "resume=moved", "until=6", "trainer.device=cuda")
    train("resume=moved", "trainer.device=cpu")
    assert values("moved", "val/loss") == pytest.approx(values("cpu", "val/loss"), rel=1e-5)


@pytest.mark.processes
def test_an_operation_without_a_deterministic_form_is_named_with_the_way_out():
    run = (
        "train",
        *OWN,
        *ON_DEVICE,
        "model._target_=on_device.Cumulative",
        "trainer.max_steps=2",
        "run_dir=run",
    )
    said = on_device(*run, "trainer.deterministic=true", expect=2)
    assert "no deterministic form of cumsum_cuda_kernel" in said
    assert "trainer.deterministic=auto" in said
    assert "Traceback" not in said
    on_device(*run, "trainer.deterministic=warn")


@pytest.mark.processes
@pytest.mark.parametrize("model", ["lstm", "awd_lstm"])
def test_fsdp_trains_an_lstm_whose_weights_cudnn_would_flatten(model):
    run = (
        "data.paragraphs=100",
        f"model={model}",
        "model.hidden_size=16",
        "model.embedding_size=16",
        *COMMON,
    )
    run += ("trainer.max_steps=5", "parallel=fsdp")
    two_processes(*run, "run_dir=plain")
    two_processes(*run, "run_dir=flattened", prepare=pretend.flatten_as_cudnn)
    assert_same_run("plain", "flattened")


def test_tf32_is_set_recorded_and_put_back():
    run = (*POINTS, "trainer.max_epochs=1", "+policy.sees._target_=on_device.SeesTF32")
    for setting, matmul, cudnn in ("true", True, True), ("false", False, False), ("null", False, True):
        steadytrain.fit(*run, f"trainer.tf32={setting}", f"run_dir={setting}_")
        assert [values(f"{setting}_", f"policy/sees/{kind}") for kind in ("matmul", "cudnn")] == [
            [matmul],
            [cudnn],
        ]
        assert record(f"{setting}_")["provenance"]["tf32"] == {"matmul": matmul, "conv": cudnn, "rnn": cudnn}
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)
    assert "trainer.tf32 must be" in refused("train", *POINTS, "trainer.tf32=high")


def test_several_processes_are_told_why_they_cannot_have_the_device(monkeypatch, caplog):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(UsageError, match="MPS has no collectives"):
        choose_device("mps")
    assert choose_device("auto").type == "cpu"
    assert "cannot share an Apple GPU" in caplog.text
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UsageError, match=r"2 processes .* torch sees 1\. Use --nproc-per-node 1"):
        choose_device("auto")


@pytest.mark.processes
@pytest.mark.parametrize("ranks", ["1", "01"])
def test_a_refusal_is_printed_once_whichever_processes_meet_it(ranks):
    said = two_processes(*OWN, "model._target_=on_device.unwelcome", expect=1, REFUSED_RANKS=ranks).err
    assert said.count("Error: There is no room here.") == 1
