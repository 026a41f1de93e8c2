"""Models and losses that the project was not written for, against a plain loop and through a kill."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ordinary
from helpers import (
    OWN,
    SIGNALLED,
    SIGNALLER,
    Process,
    assert_same_run,
    assert_weights,
    command,
    plain_batches,
    train,
    values,
)
from kinds import KINDS, SparseEmbeddings
from toys import Points


@pytest.mark.processes
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_equals_a_plain_loop_and_survives_a_kill(kind):
    optimizer_class = torch.optim.SparseAdam if kind is SparseEmbeddings else torch.optim.Adam
    run = (
        *OWN,
        f"model._target_=kinds.{kind.__name__}",
        "task=custom",
        "task._target_=kinds.OwnLoss",
        "optimizer=custom",
        f"optimizer._target_=torch.optim.{optimizer_class.__name__}",
        "optimizer.lr=0.02",
        "data.eval_batch_size=64",
        "checkpoint.every_steps=4",
        SIGNALLER,
    )
    assert "Warning" not in train(*run, "run_dir=straight").err

    torch.manual_seed(0)
    np.random.seed(0)
    model, losses, valid = kind(), [], Points(41, 1)
    optimizer = optimizer_class(model.parameters(), lr=0.02)
    for _ in range(2):
        model.train()
        for _, x, y in plain_batches(1):
            optimizer.zero_grad()
            total, count = model.loss(x, y)
            (loss := total.sum() / count).backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            total, count = model.eval().loss(valid.points, valid.labels)
    assert values("straight", "train/loss_step") == pytest.approx(losses, rel=1e-4)
    assert_weights("straight", model.train(), rtol=1e-3, atol=1e-4)
    evaluated = json.loads(command("evaluate", "straight", "--checkpoint", "last").out)["val/loss"]
    assert [values("straight", "val/loss")[-1], evaluated] == pytest.approx(
        [(total.sum() / count).item()] * 2, rel=1e-4
    )

    Process("train", *run, "run_dir=killed", SIGNAL="SIGKILL", SIGNAL_AT=11).wait(-9)
    train(*run, "run_dir=killed")
    assert_same_run("straight", "killed")


LOSSES = {
    "task.loss=null": {},
    "+task.loss={_target_:torch.nn.CrossEntropyLoss,label_smoothing:0.1}": {"label_smoothing": 0.1},
    "task.loss=ordinary.weighted_loss": {"weight": ordinary.WEIGHTS},
}
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01},
    "AdamW": {"eps": 0.001},
    "RMSprop": {"eps": 0.001},
}
SCHEDULERS = {
    "ExponentialLR": {"gamma": 0.5},
    "OneCycleLR": {"max_lr": 0.03, "total_steps": 20},
    "MultiStepLR": {"milestones": [1]},
}


@pytest.mark.many_runs
@pytest.mark.parametrize("seed", range(12))
def test_any_combination_equals_a_plain_loop_and_its_own_resume(seed, monkeypatch):
    draw = random.Random(seed)
    parts = {name: draw.random() < 0.5 for name in ("norm", "frozen", "buffer", "dropout")}
    loss, optimizer, scheduler = (draw.choice(list(one)) for one in (LOSSES, OPTIMIZERS, SCHEDULERS))
    accumulate, clip = draw.choice([1, 2, 3, 4]), draw.choice([None, 0.5])
    run = (
        *OWN,
        *ordinary.PARTLY_LABELLED,
        "model._target_=ordinary.Assorted",
        *(f"+model.{name}={is_on}" for name, is_on in parts.items()),
        loss,
        "optimizer=custom",
        f"optimizer._target_=torch.optim.{optimizer}",
        "optimizer.lr=0.02",
        *(f"+optimizer.{name}={value}" for name, value in OPTIMIZERS[optimizer].items()),
        "scheduler=torch",
        f"scheduler.build._target_=torch.optim.lr_scheduler.{scheduler}",
        *(f"+scheduler.build.{name}={value}" for name, value in SCHEDULERS[scheduler].items()),
        f"trainer.accumulate={accumulate}",
        f"trainer.clip_norm={clip or 'null'}",
        SIGNALLER,
    )
    train(*run, "run_dir=straight")

    torch.manual_seed(0)
    model, data = ordinary.Assorted(**parts), ordinary.Partly(90, 0)
    plain = getattr(torch.optim, optimizer)(model.parameters(), lr=0.02, **OPTIMIZERS[optimizer])
    schedule = getattr(torch.optim.lr_scheduler, scheduler)(plain, **SCHEDULERS[scheduler])
    for _ in range(2):
        for x, y in zip(data.points.split(16 * accumulate), data.labels.split(16 * accumulate), strict=True):
            plain.zero_grad()
            F.cross_entropy(torch.cat([model(part) for part in x.split(16)]), y, **LOSSES[loss]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
            plain.step()
            if scheduler == "OneCycleLR":
                schedule.step()
        if scheduler != "OneCycleLR":
            schedule.step()
    assert_weights("straight", model, rtol=1e-3, atol=1e-4)
    valid = ordinary.Partly(41, 1)
    expected = F.cross_entropy(model.eval()(valid.points), valid.labels, **LOSSES[loss]).item()
    assert values("straight", "val/loss")[-1] == pytest.approx(expected, rel=1e-4)

    # By a signal, or by an error half-way through the next step.
    steps, how = len(values("straight", "train/lr")), draw.choice(["SIGNAL_AT", "FAIL_AT"])
    with monkeypatch.context() as patch:
        patch.setenv(how, str(draw.randint(2, steps - 1)))
        train(*run, "run_dir=stopped", expect=SIGNALLED if how == "SIGNAL_AT" else 1)
    train(*run, "run_dir=stopped")
    assert_same_run("straight", "stopped")
