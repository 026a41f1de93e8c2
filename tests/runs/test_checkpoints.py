import json
import math
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import (
    POINTS,
    SIGNALLED,
    SIGNALLER,
    Process,
    checkpoint_steps,
    command,
    lines,
    record,
    tensorboard,
    train,
    values,
    wait_until,
)
from ordinary import Clock
from steadytrain.files.locks import Lock
from steadytrain.runs import new_checkpoints
from steadytrain.runs.best import Criterion
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.storage import read_manifest
from steadytrain.state import copying
from steadytrain.state.copying import Copier


@pytest.mark.parametrize(("metric", "mode"), [("val/loss", "min"), ("train/loss", "max")])
def test_the_last_and_the_best_are_kept_whatever_the_saving_period(metric, mode):
    train(
        *POINTS,
        "optimizer.lr=1.5",
        "trainer.max_epochs=8",
        "checkpoint.every_epochs=null",
        "checkpoint.keep_last=1",
        "checkpoint.keep_best=2",
        f"checkpoint.metric={metric}",
        f"checkpoint.mode={mode}",
        "run_dir=run",
    )
    ranked = sorted(lines("run", "epoch"), key=lambda line: line[metric], reverse=mode == "max")
    assert checkpoint_steps("run") == sorted({48, ranked[0]["step"], ranked[1]["step"]})
    assert record("run")["best"] == {"metric": metric, "value": ranked[0][metric], "step": ranked[0]["step"]}
    assert values("run", "best/steps_since")[-1] == 48 - ranked[0]["step"]
    for kept in record("run")["checkpoints"]:
        assert kept["metrics"][metric] == lines("run", "epoch")[kept["epoch"]][metric]


def test_saving_by_steps_and_by_minutes(monkeypatch):
    train(*POINTS, "checkpoint.every_steps=5", "checkpoint.keep_last=99", "run_dir=steps")
    assert checkpoint_steps("steps") == [5, 6, 10, 12]
    monkeypatch.setattr("steadytrain.runs.checkpoints.time", SimpleNamespace(monotonic=lambda: Clock.now))
    clock = "+policy.clock._target_=ordinary.Clock"
    train(*POINTS, clock, "checkpoint.every_minutes=3.5", "checkpoint.keep_last=99", "run_dir=minutes")
    assert checkpoint_steps("minutes") == [4, 6, 10, 12]  # the wait begins anew at the epoch's save


def test_a_save_reads_no_more_for_many_kept_checkpoints_and_the_end_prunes(monkeypatch):
    reads = []
    monkeypatch.setattr(
        "steadytrain.runs.catalog.read_manifest", lambda path: reads.append(path) or read_manifest(path)
    )
    monkeypatch.setattr("steadytrain.runs.checkpoints.time", SimpleNamespace(monotonic=count().__next__))
    often = ("checkpoint.every_steps=1", "checkpoint.keep_last=60", "checkpoint.every_minutes=null")
    train(*POINTS, *often, SIGNALLER, "trainer.max_epochs=8", "run_dir=run")
    del reads[:]
    monkeypatch.setenv("SIGNAL_AT", "72")
    train("resume=run", "trainer.max_epochs=13", expect=SIGNALLED)
    assert len(reads) < 6 * 72  # at the start and the end, and not at each of 24 saves
    assert [one["step"] for one in record("run")["checkpoints"]] == checkpoint_steps("run")
    assert checkpoint_steps("run")[-60:] == list(range(13, 73))
    assert len(checkpoint_steps("run")) <= 61


def test_a_resume_may_rank_by_another_metric_or_mode():
    train(*POINTS, "checkpoint.keep_last=9", "run_dir=run")
    train("resume=run", "checkpoint.mode=max", "trainer.max_epochs=3")
    assert record("run")["best"]["value"] == max(values("run", "val/loss"))


def test_nan_is_never_best():
    checkpoints = [
        Checkpoint(Path(), step, 0, {"m": value}) for step, value in enumerate([math.nan, 2.0, 1.0, 1.0])
    ]
    assert [one.step for one in Criterion("m", "min").rank(checkpoints)] == [2, 3, 1]
    assert [one.step for one in Criterion("m", "max").rank(checkpoints)] == [1, 2, 3]


def test_a_copy_is_apart_from_the_original_and_reuses_its_memory():
    weight, copier = torch.zeros(3), Copier()
    first = copier.copy({"a": weight, "tied": [weight.detach()]})
    weight += 1
    assert first["a"].tolist() == [0, 0, 0]
    assert first["a"] is first["tied"][0]
    assert copier.copy({"a": weight})["a"].data_ptr() == first["a"].data_ptr()


def test_a_first_copy_waits_for_its_reserved_memory_and_fills_it(monkeypatch):
    reserved, touch = set(), copying._touch

    def touch_late(buffers):
        reserved.update(one.data_ptr() for one in buffers)
        time.sleep(0.1)
        touch(buffers)

    monkeypatch.setattr(copying, "_touch", touch_late)
    weight, copier = torch.randn(300, 200), Copier()
    large = [weight, weight.t(), weight + 1, weight.double()]
    copier.reserve([*large, weight, weight.to_sparse()])
    state = [torch.ones(3), *reversed(large)]  # it has changed meanwhile
    copies = copier.copy(state)
    time.sleep(0.2)
    assert all(map(torch.equal, copies, state))
    assert {one.data_ptr() for one in copies[1:]} == reserved


def test_a_run_reserves_for_the_optimizers_state_too(monkeypatch):
    shapes = []
    monkeypatch.setattr(copying, "_touch", lambda buffers: shapes.extend(one.shape for one in buffers))
    train("data=spirals", "model.hidden_size=200", "model.layers=2", "trainer.max_epochs=2", "run_dir=run")
    assert shapes == [(200, 200)] * 3


def test_a_copy_ties_only_what_was_tied():
    rows, empty = torch.eye(2), torch.empty(0, 2)
    copies = Copier().copy([rows[0], rows[1], empty, empty.clone(), empty.detach()])
    assert [copies[0].tolist(), copies[1].tolist()] == rows.tolist()
    assert copies[2] is not copies[3]
    assert copies[2] is copies[4]


UNVALIDATED = (
    *POINTS,
    "trainer.validate=false",
    "trainer.max_epochs=6",
    "optimizer.lr=1.5",
    "checkpoint.keep_last=1",
    SIGNALLER,
    "run_dir=run",
)


def start_held():
    trainer = Process("train", *UNVALIDATED, HOLD_AT=7)
    wait_until(lambda: any(Path().glob("holding-*")))
    return trainer


@pytest.mark.processes
def test_a_watcher_scores_every_checkpoint_and_decides_the_best():
    train(*UNVALIDATED[:-1], "trainer.validate=true", "run_dir=validated")
    trainer = start_held()
    first = Process("watch", "run", "--all")
    wait_until(lambda: '"step": 6' in first.output)
    first.kill()
    second = Process("watch", "run", "--all")
    wait_until(Lock(Path("run/watch/valid/.lock")).is_held)
    Path("go").touch()
    trainer.wait(0)
    second.wait(0)
    assert [json.loads(line)["step"] for line in second.output.splitlines()] == [12, 18, 24, 30, 36]
    scores = [
        json.loads(path.read_text())["metrics"]["val/loss"]
        for path in sorted(Path("run/watch/valid").glob("step_*"))
    ]
    assert scores == values("validated", "val/loss")
    assert [step for step, _ in tensorboard("run/tensorboard/watch_valid")["val/loss"]] == [
        6,
        12,
        18,
        24,
        30,
        36,
    ]
    assert record("run")["best"] == record("validated")["best"]
    assert checkpoint_steps("run") == checkpoint_steps("validated")


@pytest.mark.processes
def test_a_dead_watcher_holds_nothing_back():
    trainer = start_held()
    watcher = Process("watch", "run", "--all")
    wait_until(lambda: '"step": 6' in watcher.output)
    watcher.kill()
    Path("go").touch()
    trainer.wait(0)
    assert checkpoint_steps("run") == [6, 36]


@pytest.mark.processes
def test_the_iterator_keeps_what_it_has_not_reached():
    trainer, seen = start_held(), []
    for checkpoint in new_checkpoints("run"):
        Path("go").touch()
        wait_until(lambda: 36 in checkpoint_steps("run"))
        assert checkpoint.path.exists()
        seen.append(checkpoint.step)
    trainer.wait(0)
    assert seen == [6, 12, 18, 24, 30, 36]


def test_watch_takes_the_latest_or_a_filtered_all():
    train(*POINTS, "checkpoint.every_steps=1", "checkpoint.keep_last=99", "run_dir=run")
    for flags, steps in (((), [12]), (("--all", "--every", "4"), [4, 8])):
        assert [
            json.loads(line)["step"] for line in command("watch", "run", *flags).out.splitlines()
        ] == steps
