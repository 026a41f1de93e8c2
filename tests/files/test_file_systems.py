"""A file system without flock, which cannot sync a folder either."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from faults import plain_file_system, stall_in_a_save
from helpers import POINTS, SIGNALLER, Process, assert_same_run, fingerprint, record, train, wait_until
from steadytrain.files.locks import LAPSE_SECONDS

RUN = ("train", *POINTS, "model.dropout=0.1", SIGNALLER, "run_dir=run")


def on(machine, *words, **environment):
    return Process(*words, prepare=partial(plain_file_system, machine), **environment)


def finished(process, code):
    process.wait(code)
    return process.output


@pytest.fixture
def holder(request):
    if moment := getattr(request, "param", None):
        process = Process(*RUN, prepare=partial(stall_in_a_save, moment, "first"), HOLD_AT=9, IN_A_SAVE=1)
    else:
        process = on("first", *RUN, HOLD_AT=9)
    wait_until(lambda: Path(f"holding-{process.pid}").exists() and (not moment or Path("stalled").exists()))
    yield process
    process.kill()


def let_the_lease_lapse():
    (lease,) = Path("run").glob(".lock.lease-*")
    os.utime(lease, (time.time() - LAPSE_SECONDS,) * 2)


@pytest.mark.processes
def test_a_run_warns_once_keeps_others_out_and_resumes_after_a_kill(holder):
    for machine in "first", "second":
        assert "Another process is using" in finished(on(machine, *RUN), 2)
    holder.kill()
    said = finished(on("first", *RUN), 0)
    assert (said.count("has no flock"), said.count("cannot sync a folder")) == (1, 1)
    train(*RUN[1:], "run_dir=straight")
    assert_same_run("straight", "run")
    assert "nothing to do" in finished(on("second", *RUN), 0)  # at once, since the lease was given back


@pytest.mark.processes
@pytest.mark.parametrize("holder", [None, "before", "after"], indirect=True)
def test_another_machine_takes_over_a_lapsed_lease_and_its_holder_leaves_the_folder_alone(holder):
    os.kill(holder.pid, signal.SIGSTOP)
    assert "running" in finished(on("second", "runs", "."), 0)
    let_the_lease_lapse()
    finished(on("second", *RUN), 0)
    before = fingerprint("run/checkpoints"), record("run")
    Path("go").touch()
    os.kill(holder.pid, signal.SIGCONT)
    assert "run_rescued_" in finished(holder, 1)
    assert (fingerprint("run/checkpoints"), record("run")) == before
    train(*RUN[1:], "run_dir=straight")
    assert_same_run("straight", "run")


@pytest.mark.processes
def test_of_several_that_find_a_lapsed_lease_one_gets_it(holder):
    holder.kill()
    let_the_lease_lapse()
    others = [on(f"other {at}", *RUN, HOLD_AT=10) for at in range(4)]
    try:
        wait_until(lambda: sum("Another process" in one.output for one in others) == 3)
        Path("go").touch()
        assert sorted(one.wait() for one in others) == [0, 2, 2, 2]
    finally:
        for one in others:
            one.kill()
    assert len(record("run")["resumes"]) == 1
