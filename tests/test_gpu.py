"""`make test-gpu`: what only a real device can show. Each test fills a row of the table that gpu_table.py prints."""

import time
import warnings

import pytest
import torch
import torch.nn.functional as F

import steadytrain
from helpers import (
    COMMON,
    DATES,
    OWN,
    POINTS,
    ROOT,
    Process,
    assert_same_run,
    command,
    in_processes,
    record,
    refused,
    train,
    values,
    write_table,
)
from on_device import OWN_CODE, ROLLING_BACK, SHORT, STATEFUL
from steadytrain.contracts import Shard
from steadytrain.hardware.devices import synchronize
from steadytrain.launch.saved_run import SavedRun
from toys import draw_bars

pytestmark = pytest.mark.gpu

TEXT = ("data.paragraphs=100", "data.batch_size=8", "data.window=16", *COMMON)
RECURRENT = (*TEXT, "model.embedding_size=16", "model.hidden_size=16")
MODELS = {
    "awd_lstm": (*RECURRENT, "model=awd_lstm", "optimizer=asgd"),
    "lstm": (*RECURRENT, "model=lstm"),
    "transformer": (*TEXT, "model=transformer", "model.width=32", "optimizer=muon"),
    "seq2seq": (*DATES, "data.held_out_size=4"),
    "mlp": (*POINTS, "model.dropout=0.1", "+policy=ema"),
    "tabular": ("data.batch_size=4", "model.members=2"),
    "cnn": ("data=image_folder", "data.path=bars", "data.batch_size=4", "model.stages=2", *COMMON),
    "hf": ("model.lora={r: 2}", *COMMON),
    "hf, on packed conversations": ("model.lora={r: 2}", "trainer.log_samples=1"),
    "a user's, with cuDNN's dropout": (*OWN_CODE, *STATEFUL, "+model.dropout=0.5"),
}


@pytest.fixture
def exactly(device):
    return f"trainer.device={device}", "trainer.deterministic=true", *SHORT


def needs_cuda(device):
    if not device.startswith("cuda"):
        pytest.skip("only for CUDA")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_exact_resume(model, precision, exactly, row):
    row(f"exact resume: {model}", precision)
    run = (*MODELS[model], *exactly, f"trainer.precision={precision}", "trainer.test=false")
    if model == "cnn":
        draw_bars("bars", 8)
    elif model == "tabular":
        run = (*write_table("rows.csv"), *run)
    elif model == "hf":
        run = (*pytest.importorskip("pretrained").tiny("gpt2"), *run)
    elif model.startswith("hf"):
        run = (*pytest.importorskip("chats").tiny("reasoning"), *run)
    train(*run, "run_dir=straight")
    train(*run, "until=6", "run_dir=stopped")
    Process("train", "resume=stopped").wait(0)  # which has nothing of this one's on the device
    assert_same_run("straight", "stopped")


def test_every_shipped_model_is_among_those(row):
    row("no shipped model is left out")
    assert {path.stem for path in (ROOT / "conf" / "model").iterdir()} - {"custom"} <= MODELS.keys()


def test_the_cpus_numbers(device, row):
    run = (*RECURRENT, *SHORT, "model=lstm", "model.dropout=0", "trainer.tf32=false")
    row("the losses of a CPU, and its scores of the weights")
    train(*run, "run_dir=cpu")
    train(*run, f"trainer.device={device}", "run_dir=run")
    assert values("run", "train/loss_step") == pytest.approx(values("cpu", "train/loss_step"), rel=1e-3)
    on_cpu = steadytrain.load("run", device="cpu").evaluate()["val/loss"]
    assert on_cpu == pytest.approx(record("run")["best"]["value"], rel=1e-4)


def test_rollback_and_replay(exactly, row):
    row("rollback, replay and verify")
    train(*MODELS["awd_lstm"], *exactly, *ROLLING_BACK, "run_dir=run")
    assert len(values("run", "train/skipped_step")) == 2
    assert "bit-identical" in train("replay=run/incidents/step_000000005").out
    command("verify", "run")


def test_memory(device, row):
    row("memory figures")
    run = [one for one in MODELS["transformer"] if one != "policy.memory=null"]
    train(*run, *SHORT, f"trainer.device={device}", "run_dir=run")
    weights = sum(one.nbytes for one in SavedRun("run", "cpu").model.parameters()) / 2**20
    tags = ["cuda_allocated", "cuda_peak_allocated", "cuda_peak_reserved"] if "cuda" in device else ["rss"]
    sizes = [values("run", f"memory/{tag}_mb")[-1] for tag in tags]
    row("memory figures", ", ".join(f"{tag} {size:.1f} MB" for tag, size in zip(tags, sizes, strict=True)))
    assert sorted([2 * weights, *sizes]) == [2 * weights, *sizes]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("mode", ["DDP", "FSDP"])
def test_a_process_group(mode, count, device, exactly, row):
    row(f"{mode}: an LSTM learns as in one process, and resumes", f"group of {count}")
    if device == "mps" or count > max(1, torch.cuda.device_count() if device == "cuda" else 0):
        pytest.skip("needs that many CUDA devices")
    run = (*RECURRENT, *exactly, "model=lstm", "model.dropout=0", "trainer.tf32=false")
    train(*run, "run_dir=alone")
    run += ("parallel=fsdp" if mode == "FSDP" else "parallel._target_=on_device.AlwaysDDP",)
    in_processes(count, *run, "run_dir=straight")
    in_processes(count, *run, "until=6", "run_dir=stopped")
    in_processes(count, "resume=stopped")
    for tag in "train/loss_step", "train/grad_norm", "val/loss":
        assert values("straight", tag) == pytest.approx(values("alone", tag), rel=1e-3)
    assert_same_run("straight", "stopped")


def test_an_lstm_under_bfloat16(device, row):
    row("bf16 keeps cuDNN's LSTM from float16")
    needs_cuda(device)
    train(*OWN_CODE, f"trainer.device={device}", "trainer.precision=bf16", "run_dir=run")
    saved = SavedRun("run", device)
    with saved.autocast():
        assert saved.model.lstm(torch.ones(3, 2, 1, device=device))[0].dtype == torch.float32


def test_tf32(device, row):
    row("trainer.tf32 changes the rounding")
    needs_cuda(device)
    if torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("this GPU has no TF32")
    for setting in "true", "false":
        run = (*MODELS["transformer"], *SHORT, "model.width=256", f"trainer.device={device}")
        train(*run, "trainer.deterministic=true", f"trainer.tf32={setting}", f"run_dir=tf32_{setting}")
    rounded, whole = values("tf32_true", "train/loss_step"), values("tf32_false", "train/loss_step")
    assert whole != rounded == pytest.approx(whole, rel=0.05)


def test_a_nondeterministic_operation(device, exactly, row):
    row("an operation without a deterministic form is named")
    needs_cuda(device)
    said = refused("train", *OWN, *exactly, "model._target_=on_device.Pooling")
    assert "no deterministic form of adaptive_avg_pool2d_backward" in said


def test_waits(device, row):
    row("the host waits once a step")
    needs_cuda(device)
    with warnings.catch_warnings():
        waiting = "+policy.waits._target_=on_device.CudaWaits"
        train(*MODELS["transformer"], *SHORT, f"trainer.device={device}", waiting, "run_dir=run")
    assert values("run", "time/waits_step")[1:] == [1] * 7


def test_speed(device, row):
    """The same model, batches and optimizer. The rates are only shown."""
    row("tokens/s")
    steps, width, rows, window = (10, 64, 16, 32) if device == "cpu" else (100, 512, 64, 128)
    sizes = (f"model.width={width}", f"data.batch_size={rows}", f"data.window={window}", "model.dropout=0")
    length = (f"trainer.steps_per_epoch={steps}", "trainer.max_epochs=2", "trainer.log_every=5")
    optimizer = ("optimizer=adamw", "optimizer.lr=0.001", "scheduler=constant", "scheduler.warmup_steps=0")
    train("model=transformer", *sizes, *length, *optimizer, f"trainer.device={device}", "run_dir=run")

    untrained = SavedRun("run", device)
    untrained.data.prepare(untrained.folder.data)
    model, batches = untrained.model.train(), untrained.data.stream("train", 0, Shard())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.001, (0.9, 0.99), fused=True), []
    for _ in range(2):
        tokens, started = 0, time.perf_counter()
        for batch in (next(batches).data for _ in range(steps)):
            logits = model(batch["input"].to(device, non_blocking=True))
            loss = F.cross_entropy(
                logits.flatten(0, 1), batch["target"].to(device, non_blocking=True).flatten()
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
            tokens += batch["count"]
        synchronize(loss.device)
        plain = tokens / (time.perf_counter() - started)
    ours = values("run", "speed/tokens_per_second")[-1]
    row(
        "tokens/s",
        f"{ours:,.0f}; a plain loop {plain:,.0f}; {ours / plain:.2f} times (Transformer of width {width}, fp32)",
    )
    assert values("run", "train/loss_step")[0] == pytest.approx(losses[4].item(), rel=1e-2)
