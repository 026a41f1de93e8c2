import json
import math
import os
import pty
import random
import subprocess
import sys
import termios
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from helpers import (
    OWN,
    POINTS,
    TRAIN,
    Process,
    assert_same_run,
    assert_weights,
    checkpoint_steps,
    comparable,
    lines,
    record,
    seeded,
    state,
    train,
    values,
)
from ordinary import Assorted, Clock
from steadytrain.contracts import EpochFinished, GradientsReady
from steadytrain.models import MLP
from steadytrain.policies import EarlyStop, LossStop, Spike, stopping
from toys import Points


def first_stop(policy, losses):
    events = (
        EpochFinished(0, 0, (), {"train/loss": loss, "val/loss": loss}, {}, 0, {}, 0) for loss in losses
    )
    return next((epoch for epoch, event in enumerate(events) if policy.epoch_finished(event)), None)


@pytest.mark.parametrize(
    ("losses", "stop"),
    [
        ([4, 1, 3, 3.1], 3),
        ([-1, -2, -5, -4.9], None),
        ([-1, 0.5, 1.5], 2),
        ([1, math.nan], 1),
        ([math.inf], 0),
    ],
)
def test_loss_stop(losses, stop):
    assert first_stop(LossStop(), losses) == stop


def test_early_stop():
    assert first_stop(EarlyStop(patience=2), [3, 4, 2, 2, 2.5, 1]) == 4
    assert first_stop(EarlyStop(patience=2, mode="max", min_delta=0.5), [0, 1, 1.2, 1.4]) == 3


def alarms(losses, norms=None, **settings):
    policy = Spike(**settings)
    events = (
        GradientsReady(step, 0, loss, norms[step - 1] if norms else 1.0, 8, False)
        for step, loss in enumerate(losses, 1)
    )
    return [event.step for event in events if policy.gradients_ready(event)]


def noisy(level, count=60):
    draw = random.Random(0)
    return [draw.gauss(level, 0.1) for _ in range(count)]


def test_spike_rules():
    assert alarms([1] * 29 + [99] + [1] * 10 + [24, *[1] * 10, 26, 1, 26], outlier=None) == [52, 54]
    assert alarms([*noisy(4), 4.5, 7]) == [62]
    assert alarms([*noisy(-4), -9, -4, 3]) == [63]
    assert alarms([0] * 50 + [1e-6, 1], norms=[0] * 52) == [52]
    assert alarms(noisy(4), norms=[1] * 57 + [5, 1, 500]) == [60]
    assert alarms(noisy(4) + noisy(400))[-1] < 90  # a lasting change becomes the new level


def healthy_run(target, batch_size, seed):
    """The losses and gradient norms of 1,200 steps of a plain loop."""
    torch.manual_seed(seed)
    x = torch.randn(800, 8)
    y = {"sine": x[:, :1].sin(), "skewed": x[:, :1].exp(), "classes": x[:, :3].argmax(1)}[target]
    loss_of = torch.nn.CrossEntropyLoss() if target == "classes" else torch.nn.MSELoss()
    model = MLP(8, 3 if target == "classes" else 1)
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), 0.003, fused=True), [], []
    for rows in torch.cat([torch.randperm(800) for _ in range(48)]).split(batch_size)[:1200]:
        optimizer.zero_grad()
        (loss := loss_of(model(x[rows]), y[rows])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return losses, norms


@pytest.mark.parametrize(("target", "batch_size"), [("sine", 8), ("sine", 4), ("skewed", 8), ("classes", 8)])
def test_a_healthy_noisy_run_raises_no_alarm_but_a_spike_in_it_does(target, batch_size):
    losses, norms = healthy_run(target, batch_size, seed=100)
    assert alarms(losses, norms) == []
    losses[699] = 30 * max(losses[599:699])
    assert alarms(losses, norms) == [700]


def test_gradients_ready_sees_and_may_change_the_gradients_that_are_applied():
    masks = ("model._target_=ordinary.Assorted", "+policy.masks._target_=ordinary.MasksGradients")
    train(
        *OWN,
        *masks,
        "optimizer=sgd",
        "trainer.accumulate=2",
        "trainer.clip_norm=0.2",
        "trainer.max_epochs=1",
        "run_dir=run",
    )
    model, data, norms = seeded(Assorted), Points(90, 0), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for x, y in zip(data.points.split(32), data.labels.split(32), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        norms.append(torch.nn.utils.get_total_norm([one.grad for one in model.parameters()]).item())
        model.head.weight.grad.zero_()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    assert values("run", "policy/masks/norm_step") == pytest.approx(norms, rel=1e-5)
    assert_weights("run", model)


def test_a_stop_still_validates_saves_and_tests():
    train(
        *POINTS,
        "+data.test={_target_:toys.Points,size:9,seed:2}",
        "+policy.ask={_target_:toys.Asker,request:stop,step:8}",
        "run_dir=run",
    )
    assert (record("run")["status"], record("run")["reason"]) == ("stopped", "asked")
    assert (lines("run", "epoch")[-1]["step"], checkpoint_steps("run")[-1]) == (8, 8)
    assert "test/loss" in record("run")["metrics"]


def test_a_policy_can_skip_an_update_and_ask_for_saves():
    asks = [
        f"+policy.{name}={{_target_:toys.Asker,request:{request},step:{step}}}"
        for name, request, step in (("a", "save", 2), ("b", "skip", 3), ("c", "save", 3))
    ]
    train(*POINTS, *asks, "checkpoint.keep_last=9", "run_dir=run")
    assert comparable(state("run", 2)["shared"]["model"]) == comparable(state("run", 3)["shared"]["model"])


def test_time_limit_saves_and_exits_with_75(monkeypatch):
    began = psutil.Process().create_time()  # the process is a minute old when the run starts
    monkeypatch.setattr(
        stopping, "time", SimpleNamespace(monotonic=lambda: Clock.now, time=lambda: began + 60)
    )
    run = (*POINTS, "+policy=time_limit", "+policy.clock._target_=ordinary.Clock")
    train(*run, "policy.time_limit.minutes=14.5", "run_dir=straight")
    result = train(
        *run, "policy.time_limit.minutes=11.5", "policy.time_limit.margin_minutes=2", "run_dir=run", expect=75
    )
    # The ninth step would end after ten minutes.
    assert (record("run")["status"], checkpoint_steps("run")[-1]) == ("interrupted", 8)
    assert "resume=" in result.err
    train("resume=run")
    assert_same_run("straight", "run")


@pytest.mark.processes
def test_memory_warns_of_steady_growth_only():
    base = [one for one in POINTS if one != "policy.memory=null"]
    for name, more in ("flat", ()), ("leak", ("+policy.leak._target_=toys.Leak",)):
        # Not in this process, where a leak could fill the memory that earlier tests have freed.
        (process := Process("train", *base, "trainer.max_epochs=8", *more, f"run_dir={name}")).wait(0)
        assert ("keeps growing" in process.output) == (name == "leak")
    assert len(values("leak", "memory/rss_mb_step")) == 48


def test_the_profiler_prints_and_traces():
    result = train(
        *POINTS,
        "policy.profiler.print=true",
        "policy.profiler.trace_from=3",
        "policy.profiler.trace_steps=2",
        "run_dir=run",
    )
    assert "time/avg_train_step" in result.err
    events = json.loads(Path("run/traces/step_000000003.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::cross_entropy_loss" for event in events) == 2


def test_progress_is_plain_lines_without_a_terminal():
    log = train(
        *POINTS,
        "trainer.max_epochs=5",
        "policy.progress.every_epochs=2",
        "policy.progress.plain_seconds=1e-9",
    ).err
    assert "\r" not in log
    assert "step 7/30 | loss" in log
    assert [line.split(" |")[0] for line in log.splitlines() if "examples/s" in line] == [
        "epoch 1",
        "epoch 3",
        "epoch 4",
    ]


@pytest.mark.processes
def test_progress_is_a_bar_on_a_terminal():
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))
    process = subprocess.Popen([sys.executable, TRAIN, *POINTS], stderr=writer)
    os.close(writer)
    shown = b""
    with pytest.raises(OSError):  # how a terminal's reader learns of the end
        while True:
            shown += os.read(reader, 4096) or os.read(-1, 1)
    assert process.wait() == 0
    assert b"0/12 [" in shown
