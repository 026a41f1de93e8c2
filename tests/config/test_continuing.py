"""A folder's config against the command's: NaN, moved data, and edits by hand."""

import shutil
from pathlib import Path

import pytest

from helpers import (
    POINTS,
    SIGNALLED,
    SIGNALLER,
    assert_same_run,
    fingerprint,
    record,
    refused,
    stop_and_resume,
    train,
)


def edit(old, new, run="run"):
    config = Path(run, "config.yaml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def test_a_config_that_holds_nan_resumes(monkeypatch):
    run = (*POINTS, "+data.train.poison_by=nan", SIGNALLER)
    train(*run, "run_dir=run")
    stop_and_resume(monkeypatch, 4, *run, like="run")
    assert record("stopped")["resumes"][0]["changes"] == {}


@pytest.mark.many_runs
def test_data_that_has_only_moved_resumes_by_either_command(monkeypatch):
    run = (*POINTS, "data.train._target_=ordinary.OnDisk", SIGNALLER)
    for folder, text in (("first", "whole"), ("other", "another")):
        Path(folder).mkdir()
        Path(folder, "70.txt").write_text(text)
    train(*run, "+data.train.root=first", "run_dir=straight")
    monkeypatch.setenv("SIGNAL_AT", "4,8")
    train(*run, "+data.train.root=first", "run_dir=run", expect=SIGNALLED)
    assert "data.train.root: first -> other" in refused("train", "resume=run", "data.train.root=other")
    shutil.copytree("first", "copy")
    train("resume=run", "data.train.root=copy", expect=SIGNALLED)
    shutil.move("copy", "moved")
    Path("copy").mkdir()
    train(*run, "+data.train.root=moved", "run_dir=run")
    assert_same_run("straight", "run")
    assert record("run")["resumes"][1]["moved"] == {"data.train.root": {"from": "copy", "to": "moved"}}


@pytest.mark.many_runs
def test_an_edit_by_hand_is_treated_and_recorded_as_overrides_are():
    run = (*POINTS, "checkpoint.keep_last=9")
    train(*run, "run_dir=run")
    shutil.copytree("run", "overridden")
    train("resume=overridden", "optimizer.lr=0.1", "trainer.max_epochs=3", "checkpoint.metric=val/accuracy")
    for old, new in (
        ("lr: 0.3", "lr: 0.1"),
        ("max_epochs: 2", "max_epochs: 3"),
        ("metric: val/loss", "metric: val/accuracy"),
    ):
        edit(old, new)
    assert "has been edited: trainer.max_epochs: 2 -> 3" in refused("train", *run, "run_dir=run")
    train("resume=run")
    assert_same_run("overridden", "run")
    assert record("run")["resumes"][0]["changes"] == record("overridden")["resumes"][0]["changes"]

    edit("batch_size: 16", "batch_size: 8")
    before = fingerprint("run")
    assert "cannot change data.batch_size: 16 -> 8" in refused("train", "resume=run")
    assert fingerprint("run") == before
