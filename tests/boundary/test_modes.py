"""Train and eval modes, batch norm, averages and lazy modules, each against a plain loop."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn

import ordinary
import steadytrain
from helpers import (
    COMMON,
    OWN,
    SIGNALLER,
    assert_weights,
    command,
    plain_batches,
    seeded,
    stop_and_resume,
    train,
    two_processes,
    values,
)
from steadytrain.errors import UsageError
from toys import Points

SGD = (*OWN, "optimizer=sgd", "trainer.clip_norm=null", SIGNALLER)
VALID = Points(41, 1)


def descend(model, batches=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3)
    for _, x, y in batches or plain_batches(2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def valid_loss(model):
    return pytest.approx(F.cross_entropy(model.eval()(VALID.points), VALID.labels).item(), rel=1e-4)


def evaluated(run):
    return json.loads(command("evaluate", run, "--checkpoint", "last").out)["val/loss"]


@pytest.mark.many_runs
def test_a_module_left_in_eval_stays_so_in_a_second_fit_too():
    model = seeded(ordinary.Assorted, dropout=True)
    for run in ("first", "second"):
        steadytrain.fit(
            "trainer.max_epochs=2",
            "policy.memory=null",
            f"run_dir={run}",
            model=model,
            train=Points(90, 0),
            valid=VALID,
        )
        assert model.stem[1].num_batches_tracked == 0


def test_a_model_that_arrives_in_eval_mode_trains_with_dropout():
    train(*SGD, "model._target_=ordinary.Pretrained", "run_dir=run")
    assert_weights("run", descend(seeded(ordinary.Pretrained).train()))


@pytest.mark.many_runs
def test_an_overridden_train_is_called_in_the_run_and_in_the_tools(monkeypatch):
    run = (*SGD, "model._target_=ordinary.Merging")
    assert "Warning" not in train(*run, "run_dir=run").err
    assert_weights("run", model := descend(seeded(ordinary.Merging)))
    assert values("run", "val/loss")[-1] == evaluated("run") == valid_loss(model)
    loaded = steadytrain.load("run", "last")
    assert loaded.evaluate()["val/loss"] == valid_loss(loaded.model) == valid_loss(model)
    stop_and_resume(monkeypatch, 8, *run, like="run")


def test_an_adapter_that_was_saved_folded_in_is_not_folded_in_again():
    frozen = ("+policy=freeze", "policy.freeze.match=0.*")
    train(*SGD, "model._target_=ordinary.Adapted", *frozen, "run_dir=run")
    assert values("run", "val/loss")[-1] == evaluated("run")


@pytest.mark.many_runs
def test_a_schedule_free_optimizer_is_scored_at_its_average(monkeypatch):
    run = (
        *SGD,
        "model._target_=ordinary.Assorted",
        "optimizer=custom",
        "optimizer._target_=ordinary.ScheduleFreeSGD",
        "optimizer.lr=0.5",
    )
    train(*run, "run_dir=run")
    model = seeded(ordinary.Assorted)
    optimizer = ordinary.ScheduleFreeSGD(model.parameters(), 0.5)
    optimizer.train()
    assert_weights("run", descend(model, optimizer=optimizer))
    optimizer.eval()
    assert values("run", "val/loss")[-1] == evaluated("run") == valid_loss(model)
    stop_and_resume(monkeypatch, 8, *run, like="run")


@pytest.mark.many_runs
@pytest.mark.parametrize("averaging", ["+policy=ema", "optimizer=asgd"])
def test_batch_norm_is_measured_anew_for_averaged_weights(averaging, monkeypatch):
    run = (
        *SGD,
        "model._target_=ordinary.Assorted",
        "+model.norm=true",
        averaging,
        "checkpoint.every_steps=5",
        "checkpoint.keep_last=9",
    )
    train(*run, "run_dir=run")
    assert_weights("run", descend(seeded(ordinary.Assorted, norm=True)))  # training does not notice
    for step in (10, 12):  # the first was not validated
        model = steadytrain.load("run", step).model
        saved = model.norm.running_mean.clone(), model.norm.running_var.clone()
        with torch.no_grad():
            update_bn([model.stem(x) for _, x, _ in plain_batches(1)], model.norm)
        torch.testing.assert_close(saved, (model.norm.running_mean, model.norm.running_var))
    assert values("run", "val/loss")[-1] == valid_loss(model)
    stop_and_resume(monkeypatch, 8, *run, like="run")


@pytest.mark.many_runs
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_trains_and_resumes(monkeypatch):
    run = (*SGD, "model._target_=ordinary.Scripted")
    assert "Warning" not in train(*run, "run_dir=run").err
    assert_weights("run", model := descend(seeded(ordinary.Scripted)))
    assert evaluated("run") == valid_loss(model)
    stop_and_resume(monkeypatch, 8, *run, like="run")


def test_a_last_batch_of_one_uses_the_running_statistics():
    train(*SGD, "model._target_=ordinary.Assorted", "+model.norm=true", "data.train.size=17", "run_dir=run")
    model, data = seeded(ordinary.Assorted, norm=True), Points(17, 0)
    for part in [slice(16), slice(16, None)] * 2:
        model.norm.train(part.stop == 16)
        descend(model, [(0, data.points[part], data.labels[part])])
    assert_weights("run", model)


@pytest.mark.many_runs
def test_lazy_modules_equal_a_plain_loop_after_a_dry_run(monkeypatch):
    run = (*SGD, "model._target_=ordinary.Lazy")
    train(*run, "run_dir=run")
    model = seeded(ordinary.Lazy)
    model.eval()(VALID.points)
    assert_weights("run", descend(model.train()))
    assert evaluated("run") == valid_loss(model)
    stop_and_resume(monkeypatch, 8, *run, like="run")
    live = [one for one in SGD if not one.startswith("model")]
    steadytrain.fit(*live, "run_dir=live", model=ordinary.Lazy())
    assert values("live", "val/loss") == values("run", "val/loss")


@pytest.mark.processes
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_and_lazy_modules_on_two_processes(reentrant):
    run = (
        *SGD,
        "model._target_=ordinary.Checkpointed",
        f"+model.reentrant={reentrant}",
        "trainer.accumulate=2",
        "optimizer.weight_decay=0.1",
    )
    # With weighted and missing labels, of which one process has none in its third batch.
    run += (*ordinary.PARTLY_LABELLED, "+data.train.blank=[32,40]", "task.loss=ordinary.weighted_loss")
    train(*run, "run_dir=one")
    two_processes(*run, "run_dir=two")
    for tag in ("train/loss_step", "train/grad_norm", "val/loss", "val/accuracy"):
        assert values("two", tag) == pytest.approx(values("one", tag), rel=1e-5)


@pytest.mark.many_runs
def test_a_part_that_an_earlier_run_left_in_eval_mode_is_refused_until_its_owner_chooses():
    def batches_counted(model):
        before = int(backbone[1].num_batches_tracked)
        steadytrain.fit("trainer.max_steps=2", *COMMON, model=model, train=Points(90, 0))
        return int(backbone[1].num_batches_tracked) - before

    def with_new_head():
        return nn.Sequential(backbone, nn.Linear(8, 3))

    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    assert batches_counted(with_new_head()) == 2
    with pytest.raises(UsageError, match=r"model\.0 is in eval mode.*model\.train\(\)"):
        batches_counted(with_new_head())
    assert batches_counted(with_new_head().train()) == 2
    model = with_new_head().train()
    backbone[1].eval()
    assert batches_counted(model) == 0
    backbone.requires_grad_(False)
    assert batches_counted(with_new_head()) == 0
