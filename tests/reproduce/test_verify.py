"""`verify` and `diff`."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from helpers import (
    DATES,
    LANGUAGE,
    OWN,
    POINTS,
    ROOT,
    SIGNALLER,
    Process,
    command,
    drop_checksums,
    fingerprint,
    lines,
    train,
    two_processes,
)

RUN = (*POINTS, "model.dropout=0.2", "checkpoint.every_steps=4", SIGNALLER)
MODEL = """
import torch

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1.0 if self.calls > 7 else 1)
"""
ROWS = """
import json
import torch

def Rows():
    return [(torch.tensor(row), index % 3) for index, row in enumerate(json.load(open("rows.json")))]
"""


def differs_at(*words):
    process = Process("verify", *words)
    process.wait(4)
    return process.output.partition("first differs at step ")[2]


@pytest.mark.processes
def test_a_killed_and_changed_run_verifies_and_an_edited_value_does_not():
    Process("train", *RUN, "run_dir=run", SIGNAL_AT=7, SIGNAL=signal.SIGKILL.name).wait(-signal.SIGKILL)
    assert "Verified: steps 1 to" in command("verify", "run").out
    train("resume=run", "optimizer.lr=0.02", "trainer.max_epochs=3")
    before = fingerprint("run")
    assert "Verified: steps 1 to 18" in command("verify", "run").out
    assert "Verified: steps 17 to 18" in command("verify", "run", "--steps", 2).out
    assert fingerprint("run") == before

    drop_checksums("run")
    logged = lines("run")
    next(line for line in logged if line["step"] == 9)["train/loss_step"] += 1e-9
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in logged))
    told = command("verify", "run", expect=4).out
    assert "first differs at step 9:\n  train/loss_step" in told
    assert "the record was edited" in told


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "overrides",
    [
        (*LANGUAGE, "trainer.log_every=5", "trainer.validate_every=7", "trainer.log_samples=1"),
        (*LANGUAGE, "optimizer=ntasgd", "trainer.max_steps=9"),
        (*DATES, "trainer.accumulate=2"),
        (*POINTS, "+policy=ema", "update=sam"),
        (*POINTS, "+policy.ask={_target_:toys.Asker,request:stop,step:8}"),
    ],
    ids=["sparse-log", "cut-short", "translation", "averaged", "stopped"],
)
def test_other_kinds_of_run_verify(overrides):
    train(*overrides, "until=3", "run_dir=run")
    assert "Verified: steps 1 to 3" in command("verify", "run").out
    train("resume=run")
    assert f"Verified: steps 1 to {lines('run')[-1]['step']}" in command("verify", "run").out


def test_a_run_that_was_rolled_back_verifies():
    poisoned = ("data.train.size=800", "data.shuffle=false", "+data.train.poison=607")
    train(*POINTS, *poisoned, "policy.spike.action=rollback", "policy.spike.every=10", "run_dir=run")
    assert len(list(Path("run/incidents").glob("step_*"))) == 2
    assert "Verified: steps 1 to 100" in command("verify", "run").out


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["auto", "fsdp"])
def test_a_run_on_two_processes_verifies(mode):
    two_processes(*RUN, f"parallel={mode}", "run_dir=run")
    assert "Verified: steps 1 to 12" in command("verify", "run").out


@pytest.mark.processes
def test_changed_code_is_found_at_the_step_where_it_matters():
    Path("counting.py").write_text(MODEL)
    Process("train", *OWN, "model._target_=counting.Model", "run_dir=run").wait(0)
    Path("counting.py").write_text(MODEL.replace("1.0", "1.25"))
    told = differs_at("run")
    assert told.startswith("8:")
    assert "code: counting.py changed" in told
    Process("verify", "run", "--saved-code").wait(0)
    (evaluation := Process("evaluate", "run", "--saved-code")).wait(0)
    assert "has changed" not in evaluation.output

    Process("train", *OWN, "model._target_=counting.Model", "run_dir=other").wait(0)
    told = command("diff", "run", "other").out
    assert "+        return super().forward(x) * (1.25" in told
    assert "Config: the same" in told
    assert "first differ at step 8:" in told


@pytest.mark.processes
def test_a_changed_sample_is_found_at_the_step_that_reads_it():
    Path("json_rows.py").write_text(ROWS)
    rows = [[index / 90, index % 3, 0.5, 1.0] for index in range(90)]
    Path("rows.json").write_text(json.dumps(rows))
    own = [one for one in POINTS if "data.train=" not in one]
    Process("train", *own, "+data.train._target_=json_rows.Rows", "data.shuffle=false", "run_dir=run").wait(0)
    rows[50][2] = 0.75  # in the fourth batch of 16
    Path("rows.json").write_text(json.dumps(rows))
    told = differs_at("run")
    assert told.startswith("4:")
    assert "data:" in told


@pytest.mark.processes
def test_a_changed_file_of_data_is_named():
    rows = [f"{index / 7},{index % 5},{'ab'[index % 2]}" for index in range(60)]
    Path("rows.csv").write_text("\n".join(["x,y,label", *rows]))
    table = ("data=table", "data.path=rows.csv", "data.target=label", "trainer.max_epochs=1")
    train(*table, "trainer.log_every=1", "run_dir=run")
    Path("rows.csv").write_text("\n".join(["x,y,label", *(f"1{row}" for row in rows)]))
    told = differs_at("run")
    assert told.startswith("1:")
    assert "Likely cause:\n  data:" in told


def test_a_run_in_format_1_can_be_compared():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", "old")
    assert "has no code" in command("diff", "old/run", "old/run").out
    # Other processors than the fixture's differ in the last digits.
    result = command("verify", "old/run", "--data-path", "old/text.txt", expect=None)
    assert ("Verified" if result.code == 0 else "code: the run's folder holds none") in result.out
