import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import (
    DATES,
    LANGUAGE,
    ON_LOOPBACK,
    POINTS,
    SIGNALLER,
    TRAIN,
    assert_same_run,
    checkpoint,
    command,
    lines,
    record,
    refused,
    state,
    torchrun,
    train,
    two_processes,
    values,
)
from steadytrain.runs.sharded import load_shards

MODES = ["parallel=auto", "parallel=fsdp"]
NO_DROPOUT = [f"model.{name}_dropout=0" for name in ("output", "hidden", "input", "word", "weight")]
NET = (*(one for one in POINTS if not one.startswith("model.")), "model=custom", "model._target_=toys.Net")
EXACT = {
    # The last batch has one sample, so one process has none.
    "samples": (*NET, "data.train.size=81", "data.valid.size=33", "optimizer=adamw", "+policy=ema"),
    "language": (
        *LANGUAGE,
        *NO_DROPOUT,
        "optimizer=asgd",
        "optimizer.lr=2",
        "data.batch_size=5",
        "trainer.max_epochs=2",
        "trainer.accumulate=2",
    ),
    "translation": (*DATES, "model.dropout=0", "optimizer=sgd", "data.batch_size=7", "trainer.accumulate=2"),
}


def assert_close_runs(one, other):
    for tag in ("train/loss_step", "train/grad_norm", "train/loss", "val/loss", "val/accuracy"):
        assert values(one, tag) == pytest.approx(values(other, tag), rel=1e-3), tag


@pytest.mark.processes
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", EXACT)
def test_two_processes_match_one(task, mode):
    train(*EXACT[task], "run_dir=one")
    result = two_processes(*EXACT[task], mode, "run_dir=two")
    assert_close_runs("two", "one")
    assert result.err.count("epoch 1 |") == 1
    assert json.loads(command("evaluate", "two").out)["val/loss"] == pytest.approx(
        record("two")["best"]["value"], rel=1e-5
    )
    assert len(list(checkpoint("two").glob("shards/*.distcp"))) == (2 if "fsdp" in mode else 0)


@pytest.mark.processes
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "base",
    [
        (
            *LANGUAGE,
            "optimizer.n=1",
            "optimizer.rule=window",
            "trainer.steps_per_epoch=2",
            "trainer.max_epochs=8",
        ),
        (*DATES, "optimizer=muon", "+policy=ema", "trainer.max_epochs=3"),
    ],
    ids=["ntasgd", "muon"],
)
def test_a_signal_to_one_process_saves_all_and_the_resume_is_exact(base, mode):
    two_processes(*base, mode, SIGNALLER, "run_dir=straight")
    two_processes(*base, mode, SIGNALLER, "run_dir=stopped", expect=1, SIGNAL_AT=13, ONLY_RANK=1)
    assert (record("stopped")["status"], record("stopped")["step"]) == ("interrupted", 13)
    assert state("stopped")["shared"]["averages"]
    two_processes("resume=stopped")
    assert_same_run("straight", "stopped")


@pytest.mark.processes
@pytest.mark.parametrize("mode", MODES)
def test_from_two_processes_to_one_and_back(mode):
    train(*EXACT["samples"], "trainer.max_epochs=3", "run_dir=one")
    torchrun(*EXACT["samples"], mode, "trainer.max_epochs=3", "trainer.max_steps=4", "run_dir=mixed")
    assert "not bit-exact" in train("resume=mixed", "parallel=auto", "trainer.max_steps=9").err
    assert "not bit-exact" in torchrun("resume=mixed", mode, "trainer.max_steps=null").err
    assert_close_runs("mixed", "one")


@pytest.mark.processes
@pytest.mark.parametrize("mode", MODES)
def test_a_spike_in_one_process_rolls_both_back(mode):
    # Sample 607 is in the second process's half of step 38; only that process asks for the stop.
    poisoned = (
        *POINTS,
        "data.train.size=800",
        "data.shuffle=false",
        "+data.train.poison=607",
        "policy.spike.action=rollback",
        "policy.spike.every=10",
        "checkpoint.every_steps=7",
    )
    train(*poisoned, "+policy.ask={_target_:toys.Asker,request:stop,step:45}", "run_dir=one")
    two_processes(
        *poisoned, "+policy.ask={_target_:toys.Asker,request:stop,step:45,rank:1}", mode, "run_dir=two"
    )
    assert (record("two")["status"], record("two")["step"]) == ("stopped", 45)
    assert [line["step"] for line in lines("two") if "train/skipped_step" in line] == list(range(35, 39))
    assert_close_runs("two", "one")
    diagnosis = two_processes("replay=two/incidents/step_000000038").out
    assert "bit-identical" in diagnosis
    assert "highest loss:\n  sample 607" in diagnosis


@pytest.mark.processes
def test_two_agents_survive_a_killed_worker():
    overrides = (*POINTS, "model.dropout=0.2", "checkpoint.every_steps=2", SIGNALLER)
    torchrun(*overrides, "run_dir=straight")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    agent = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        "2",
        "--nproc-per-node",
        "1",
        "--max-restarts",
        "3",
    ]
    agent += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"127.0.0.1:{port}",
        "--rdzv-id",
        "test",
        "--local-addr",
        "127.0.0.1",
    ]
    environment = {
        **os.environ,
        **ON_LOOPBACK,
        "SIGNAL": "SIGKILL",
        "SIGNAL_AT": "9",
        "ONLY_RANK": "1",
        "ONLY_ONCE": "killed",
    }
    agents = [subprocess.Popen([*agent, TRAIN, *overrides], env=environment) for _ in range(2)]
    try:
        assert [process.wait(180) for process in agents] == [0, 0]
    finally:
        for process in agents:
            process.terminate()
    (run,) = Path("outputs").iterdir()
    assert record(run)["resumes"][0]["step"] in (6, 8)
    assert_same_run("straight", run)


def test_a_sweep_under_torchrun_is_refused(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert "-m cannot run under torchrun" in refused("train", "-m", "seed=0,1")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("owned",)


def test_a_strangers_shard_index_runs_none_of_their_code():
    Path(".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(pickle.UnpicklingError):
        load_shards({}, Path())
    assert not Path("owned").exists()


@pytest.mark.processes
def test_compiled_fsdp_matches_one_plain_process():
    train(*POINTS, "run_dir=one")
    two_processes(*POINTS, "parallel=fsdp", "trainer.compile=true", "run_dir=two")
    assert_close_runs("two", "one")


@pytest.mark.processes
def test_accumulation_synchronises_once_a_step():
    traced = ("policy.profiler.trace_from=3", "policy.profiler.trace_steps=2")
    torchrun(
        *POINTS, "data.batch_size=4", "trainer.accumulate=3", "trainer.max_steps=5", *traced, "run_dir=run"
    )
    events = json.loads(Path("run/traces/step_000000003.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "c10d::allreduce_" for event in events) == 2


@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "told"),
    [("ActNorm", "moves the parameter model.shift"), ("Experts", "different members of a ModuleList")],
)
def test_fsdp_refuses_what_it_would_get_wrong(kind, told):
    own = (f"model._target_=kinds.{kind}", "task=custom", "task._target_=kinds.OwnLoss")
    assert told in two_processes(*NET, *own, "parallel=fsdp", expect=1).err


@pytest.mark.processes
@pytest.mark.parametrize(
    "overrides",
    [
        "model._target_=kinds.SparseEmbeddings task=custom task._target_=kinds.OwnLoss",
        "model._target_=ordinary.Assorted +model.norm=true +model.buffer=true +policy=ema parallel=fsdp",
    ],
)
def test_what_forward_moves_in_each_process_resumes_exactly(overrides):
    run = (*NET, *overrides.split(), SIGNALLER)
    two_processes(*run, "run_dir=straight")
    two_processes(*run, "run_dir=stopped", expect=1, SIGNAL_AT=8)
    two_processes(*run, "run_dir=stopped")
    assert_same_run("straight", "stopped")
