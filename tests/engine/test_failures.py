"""No work is lost to an error, a closed pipe or a process that hangs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from faults import ignore_hangups
from helpers import (
    OWN,
    SIGNALLER,
    TRAIN,
    Process,
    assert_same_run,
    checkpoint_steps,
    record,
    torchrun,
    train,
    two_processes,
    wait_until,
)

RUN = (
    *OWN,
    "model._target_=ordinary.Codebook",
    "data.train._target_=ordinary.OnDisk",
    "+data.train.root=.",
    "+policy.smoothed._target_=ordinary.Smoothed",
    SIGNALLER,
)


@pytest.fixture(autouse=True)
def _whole_file(_in_scratch_folder):
    Path("70.txt").write_text("whole")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("overrides", "saved"),
    [
        ("trainer.accumulate=3 policy.spike=null", 1),
        ("data.num_workers=1", 4),
    ],
)
def test_an_error_in_a_dataset_is_named_and_the_run_resumes_once_it_is_mended(overrides, saved):
    run = (*RUN, *overrides.split())
    train(*run, "run_dir=straight")
    Path("70.txt").write_text("cut")
    train(*run, "run_dir=run", expect=1)
    assert "in data.train, at sample 70" in record("run")["reason"]
    assert checkpoint_steps("run") == [saved]
    Path("70.txt").write_text("whole")
    train(*run, "run_dir=run")
    assert_same_run("straight", "run")


def test_an_error_in_validation_keeps_the_epoch():
    run = (
        *RUN,
        "data.train.size=64",
        "data.valid={_target_:ordinary.OnDisk,size:80}",
        "+data.valid.root=.",
        "policy.spike=null",
    )
    train(*run, "run_dir=straight")
    Path("70.txt").write_text("cut")
    assert "in data.valid, at sample 70" in train(*run, "run_dir=run", expect=1).err
    assert checkpoint_steps("run") == [4]
    Path("70.txt").write_text("whole")
    train("resume=run")
    assert_same_run("straight", "run")


@pytest.mark.many_runs
def test_an_error_inside_a_step_saves_the_step_before(monkeypatch):
    train(*RUN, "run_dir=straight")
    for step in (4, 7, 11):
        monkeypatch.setenv("FAIL_AT", str(step))
        assert "ZeroDivisionError" in train(*RUN, "run_dir=run", expect=1).err
        assert checkpoint_steps("run")[-1] == record("run")["step"] == step - 1
    monkeypatch.delenv("FAIL_AT")
    train(*RUN, "run_dir=run")
    assert_same_run("straight", "run")


def test_weights_that_are_not_finite_are_not_saved():
    Path("70.txt").write_text("cut")
    overflow = (
        "optimizer=sgd",
        "+policy=switch",
        "policy.switch.by=step",
        "policy.switch.epoch_to_value={4:3e38}",
    )
    train(*RUN, *overflow, "optimizer.weight_decay=1", "optimizer.momentum=0.9", "run_dir=run", expect=1)
    assert "sample 70" in record("run")["reason"]
    assert checkpoint_steps("run") == []


@pytest.mark.processes
def test_nohup_is_respected():
    held = Process("train", *RUN, "run_dir=run", SIGNAL="SIGHUP", SIGNAL_AT=3, prepare=ignore_hangups)
    held.wait(0)


@pytest.mark.processes
def test_ctrl_c_saves_though_the_pipe_dies_first():
    words = [sys.executable, TRAIN, *RUN, "+policy.talks._target_=ordinary.Talkative", "run_dir=run"]
    process = subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={**os.environ, "HOLD_AT": "5"}
    )
    wait_until(lambda: any(Path().glob("holding-*")))
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    Path("go").touch()
    assert process.wait(60) == 130
    assert (record("run")["status"], checkpoint_steps("run")) == ("interrupted", [5])


@pytest.mark.processes
def test_an_error_in_one_processs_data_saves_all():
    run = (*RUN, "+policy=ema", "data.batch_size=12")  # sample 70 is the second process's
    two_processes(*run, "run_dir=straight")
    Path("70.txt").write_text("cut")
    two_processes(*run, "run_dir=run", expect=1)
    assert "Process 1 has failed" in record("run")["reason"]
    assert "at sample 70" in record("run")["reason"]
    assert checkpoint_steps("run") == [5]
    Path("70.txt").write_text("whole")
    two_processes(*run, "run_dir=run")
    assert_same_run("straight", "run")


@pytest.mark.processes
@pytest.mark.parametrize(("rank", "mode"), [(1, "auto"), (0, "fsdp")])
def test_the_others_name_a_process_that_hangs_and_end(rank, mode):
    hanging = ("+policy.hangs._target_=ordinary.Hangs", f"parallel={mode}", "parallel.timeout_minutes=0.2")
    said = torchrun(*OWN, "model._target_=toys.Net", *hanging, "run_dir=run", expect=1, HANGING_RANK=rank).err
    assert f"for process {rank} (last seen at step 8)" in said
    assert (record("run")["status"], checkpoint_steps("run")) == ("failed", [6])
    assert f"process {rank} (last seen at step 8)" in record("run")["reason"]
