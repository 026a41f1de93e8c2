"""`inspect`, the weights of any step, and the spaced checkpoints that both start from."""

import json
from pathlib import Path

import pytest
import torch

import steadytrain
from edited import Total
from helpers import (
    POINTS,
    Process,
    checkpoint,
    checkpoint_steps,
    command,
    comparable,
    fingerprint,
    refused,
    state,
    tensorboard,
    train,
    two_processes,
)
from methods import GAN
from steadytrain.errors import UsageError
from steadytrain.loggers.curves import read_curves
from steadytrain.runs import RunFolder
from toys import Net, Points

RUN = (*POINTS, "model.dropout=0.2", "trainer.log_every=2")
RECALL = (
    "+metrics.recall={function:sklearn.metrics.accuracy_score,batch:{y_true:1},output:{y_pred:prediction}}"
)
POISONED = ("data.train.size=800", "data.shuffle=false", "+data.train.poison=607", "trainer.max_epochs=1")


def curves(run, first=0, last=10**6):
    found = read_curves(RunFolder(run))
    return comparable(
        {
            tag: list(curve.where((curve.steps >= first) & (curve.steps <= last)))
            for tag, curve in found.items()
        }
    )


def record_of(run):
    return {
        name: value
        for name, value in fingerprint(run).items()
        if name.parts[1] not in ("inspected", "tensorboard")
    }


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("overrides", "resume"),
    [
        (
            ("trainer.accumulate=3", "trainer.clip_norm=0.1", "trainer.validate_every=3"),
            ("optimizer.lr=0.02", "trainer.max_epochs=4"),
        ),
        ((*POISONED, "policy.spike.action=rollback", "policy.spike.every=10"), ()),
    ],
    ids=["resumed", "rolled-back"],
)
def test_hindsight_has_the_bits_of_logging_from_the_start(overrides, resume):
    added = "+policy=layers", RECALL, "+policy.total._target_=edited.Total", "trainer.log_every=1"
    for run, more in ("live", added), ("later", ()):
        train(*RUN, *overrides, *more, f"run_dir={run}")
        if resume:
            train(f"resume={run}", *resume)
    assert resume or list(Path("later/incidents").iterdir())
    before = record_of("later")
    command("inspect", "later", *added)
    assert record_of("later") == before
    assert curves("later") == curves("live") and "val/recall" in curves("later")
    assert comparable(tensorboard("later/tensorboard")) == comparable(tensorboard("live/tensorboard"))
    tag = next(tag for tag in curves("live") if tag.startswith("layers/update/"))
    assert steadytrain.load("later").history(tag) == steadytrain.load("live").history(tag)


@pytest.mark.processes
def test_hindsight_under_torchrun():
    two_processes(*RUN, "trainer.clip_norm=0.1", "+policy=layers", "run_dir=live")
    two_processes(*RUN, "trainer.clip_norm=0.1", "run_dir=later")
    command("inspect", "later", "+policy=layers")
    assert curves("later") == curves("live")


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("added", "start"), [("+policy=layers", 6), ("+policy.total._target_=edited.Total", 0)]
)
def test_a_stretch_starts_from_a_checkpoint_unless_the_policy_remembers(added, start):
    train(*RUN, added, "run_dir=live")
    train(*RUN, "run_dir=later")
    plain, told = curves("later"), command("inspect", "later", "--steps", "8:10", added).err
    assert told.rpartition("Rerunning from step ")[2].startswith(f"{start} to 10")
    assert curves("later", 8, 10) == curves("live", 8, 10)
    assert all(steps[1] == [8, 10] for tag, (steps, _) in curves("later").items() if tag not in plain)


@pytest.mark.many_runs
def test_an_addition_that_changes_the_run_is_refused_and_adds_nothing():
    train(*RUN, "run_dir=run")
    before = fingerprint("run")
    assert "differs from the run at step 8" in refused("inspect", "run", "+policy.m._target_=edited.Meddler")
    assert "differs from the run" in refused("inspect", "run", "+policy=ema")
    assert "use branch=" in refused("inspect", "run", "optimizer.lr=1")
    assert "must divide 2" in refused("inspect", "run", "trainer.log_every=3")
    assert fingerprint("run") == before


@pytest.mark.processes
def test_an_interruption_keeps_what_was_checked_and_a_branch_only_its_own_past():
    train(*RUN, "run_dir=run")
    (process := Process("inspect", "run", "+policy.i._target_=edited.Interrupter")).wait(143)
    assert "--steps 7:" in process.output
    run = steadytrain.load("run")
    assert run.history("policy/i/loss_step") == run.history("train/loss_step")[:3]
    train("branch=run@4", "optimizer.lr=0.5", "run_dir=branch")
    assert steadytrain.load("branch").steps("policy/i/loss_step") == [2, 4]


@pytest.mark.processes
def test_any_step_has_the_weights_of_a_run_that_paused_there():
    train(*RUN, "+policy=ema", "run_dir=run")
    train(*RUN, "+policy=ema", "until=9", "run_dir=paused")
    before = fingerprint("run")
    assert comparable(steadytrain.load("run", 9).model.state_dict()) == comparable(
        steadytrain.load("paused", 9).model.state_dict()
    )
    assert json.loads(command("evaluate", "paused", "--checkpoint", 0).out)["step"] == 0
    assert "has reached only step 12" in refused("evaluate", "run", "--checkpoint", 13)
    assert fingerprint("run") == before


@pytest.mark.many_runs
def test_any_step_of_a_run_on_live_objects():
    def objects():
        torch.manual_seed(0)
        return {"model": Net(), "train": Points(90, 0), "valid": Points(41, 1), "policies": [Total()]}

    settings = "data.batch_size=16", "trainer.max_epochs=2", "policy.memory=null"
    steadytrain.fit(*settings, "run_dir=run", **objects())
    steadytrain.fit(*settings, "until=4", "run_dir=paused", **objects())
    assert comparable(steadytrain.load("run", 4, **objects()).model.state_dict()) == comparable(
        state("paused")["shared"]["model"]
    )
    first = comparable(objects()["model"].state_dict())
    assert comparable(steadytrain.load("run", 0, **objects()).model.state_dict()) == first
    for step in 0, 4:
        with pytest.raises(UsageError, match="as it was before training"):
            steadytrain.load("run", step, **objects() | {"model": Net()})
    # This run has logged nothing, so only its checkpoint can show the difference.
    with pytest.raises(UsageError, match="is not that in the checkpoint"):
        steadytrain.load("paused", 2, **objects() | {"model": Net()})
    with pytest.raises(UsageError, match="only step 12") as refusal:
        steadytrain.load("run", 13, **objects())
    assert "before training" not in str(refusal.value)


@pytest.mark.many_runs
def test_a_few_spaced_checkpoints_are_kept_within_the_budget():
    long = (
        *RUN,
        "trainer.max_epochs=null",
        "trainer.max_steps=420",
        "trainer.steps_per_epoch=30",
        "checkpoint.keep_best=0",
    )
    train(*long, "run_dir=run")
    assert checkpoint_steps("run") == [150, 270, 390, 420]
    size = sum(path.stat().st_size for path in checkpoint("run").iterdir()) / 2**20
    train(*long, f"checkpoint.spaced_megabytes={1.5 * size}", "run_dir=tight")
    assert checkpoint_steps("tight") == [270, 390, 420]


@pytest.mark.many_runs
def test_a_paused_gan_gets_every_step_up_to_the_pause():
    gan = *GAN, "+update.every.main=3", "trainer.max_epochs=4", "until=13"
    train(*gan, "trainer.log_every=1", "run_dir=live")
    train(*gan, "trainer.log_every=5", "run_dir=later")
    command("inspect", "later", "trainer.log_every=1")
    live, later = steadytrain.load("live"), steadytrain.load("later")
    assert later.history("train/critic/loss_step") == live.history("train/critic/loss_step")
    assert later.steps("train/critic/loss_step") == list(range(1, 14))
