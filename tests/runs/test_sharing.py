"""Runs on one file system keep one copy of their frozen weights, and none depends on another."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from helpers import OWN, SIGNALLER, Process, command, train, values, wait_until

ADAPTED = (*OWN, "model._target_=backbones.Adapted", "trainer.max_epochs=1", SIGNALLER)

pytestmark = pytest.mark.many_runs


@pytest.fixture(autouse=True)
def _no_earlier_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def on_disk(folder="."):
    return sum(
        {
            path.stat().st_ino: path.stat().st_size
            for path in Path(folder).rglob("frozen/*")
            if path.is_file()
        }.values()
    )


def assert_whole(run):
    assert json.loads(command("evaluate", run, "--trust").out)["val/loss"] == min(values(run, "val/loss"))


def test_a_sweep_a_branch_and_a_run_elsewhere_share_one_copy_and_each_stays_whole():
    train("-m", *ADAPTED, "optimizer.lr=0.01,0.02,0.03", "run_dir=sweep")
    train(*ADAPTED, "run_dir=far/away/run")
    train("branch=far/away/run@3", "optimizer.lr=0.1", "run_dir=branch")
    assert on_disk() == on_disk("branch") > 2**20
    shutil.copytree("far/away/run", "copied")
    shutil.rmtree("sweep"), shutil.rmtree("far")
    assert_whole("copied"), assert_whole("branch")
    # Nothing else holds the space.
    assert {path.stat().st_nlink for path in Path("branch/frozen").iterdir()} == {1}


def test_a_damaged_file_is_not_taken():
    train(*ADAPTED, "run_dir=first")
    file = max(Path("first/frozen").iterdir(), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    train(*ADAPTED, "run_dir=second")
    assert_whole("second")
    assert on_disk() == on_disk("second") + file.stat().st_size


def test_without_hard_links_each_run_has_its_own_copy(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    for run in "first", "second":
        train(*ADAPTED, f"run_dir={run}")
    assert on_disk() == 2 * on_disk("second")
    assert_whole("second")


@pytest.mark.processes
def test_runs_that_have_both_written_a_file_end_with_one():
    runs = [
        Process(
            "train", *ADAPTED, f"run_dir={name}/run", HOLD_AT=2, XDG_STATE_HOME=Path(name, "state").absolute()
        )
        for name in "ab"
    ]
    wait_until(lambda: len(list(Path().glob("holding-*"))) == 2)
    assert on_disk() == 2 * on_disk("a")
    for name, other in "ab", "ba":  # Only now do they learn of each other.
        Path(name, "sibling").symlink_to(Path(other, "run").absolute())
    Path("go").touch()
    for run in runs:
        run.wait(0)
    assert on_disk() == on_disk("a/run")
