"""Settings that follow from others: directions, rates, cuts and torch's schedulers."""

import csv
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim import lr_scheduler

import steadytrain
from helpers import OWN, POINTS, SIGNALLER, record, refused, stop_and_resume, train, values
from steadytrain.contracts.metrics import known_mode
from steadytrain.policies import EarlyStop

SCORED = (*POINTS, "task=custom", "task._target_=ordinary.Scored", "optimizer.lr=0.05")


def saved(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def shown(*overrides):
    return yaml.safe_load(train(*overrides, "--cfg", "job", "--resolve").out)


def test_known_directions():
    lower = ["val/loss", "val_news/ppl_step", "train/loss/kl", "val/loss_step/kl", "train/critic/loss"]
    assert {known_mode(tag) for tag in lower} == {"min"}
    assert {
        known_mode(tag, {"f1": "max"}) for tag in ("val/accuracy_step", "train/accuracy", "val_a/f1")
    } == {"max"}
    assert {known_mode(tag) for tag in ("val/f1", "policy/mine/loss", "val/lossless")} == {None}


def test_all_that_rank_follow_the_tasks_declaration():
    keys = ("checkpoint", "scheduler", "policy.early_stop", "policy.plateau")
    watching = (
        "scheduler=plateau",
        "scheduler.patience=0",
        "+policy=[early_stop,plateau]",
        "policy.early_stop.patience=1",
        "policy.plateau.patience=0",
    )
    train(
        *SCORED, *watching, *(f"{key}.metric=val/hits" for key in keys), "trainer.max_epochs=3", "run_dir=run"
    )
    first, second, third = values("run", "val/hits")
    assert first < second < third == record("run")["best"]["value"]
    assert (record("run")["status"], set(values("run", "train/lr"))) == ("completed", {0.05})
    assert saved("run")["checkpoint"]["mode"] == "max"


def test_a_live_policy_follows_it_too():
    run = steadytrain.fit(*SCORED, "trainer.max_epochs=3", policies=[EarlyStop("val/hits", patience=1)])
    assert run.status == "completed"


@pytest.mark.parametrize("key", ["checkpoint", "policy.early_stop"])
def test_an_unknown_direction_needs_a_mode(key):
    assert f"Set {key}.mode=min or" in refused(
        "train", *SCORED, "+policy=early_stop", f"{key}.metric=val/misses"
    )


@pytest.mark.many_runs
def test_a_run_keeps_the_mode_that_it_recorded_until_its_metric_changes():
    accuracy = (
        *POINTS,
        "optimizer.lr=0.02",
        "checkpoint.metric=val/accuracy",
        "checkpoint.keep_last=9",
        "run_dir=run",
    )
    train(*accuracy, "checkpoint.mode=min")  # as the release recorded it
    assert "nothing to do" in train(*accuracy).err
    assert "usual one for val/accuracy is max" in train("resume=run", "trainer.max_epochs=3").err
    assert record("run")["best"]["value"] == min(values("run", "val/accuracy"))
    train("resume=run", "checkpoint.metric=train/accuracy")
    assert record("run")["best"]["value"] == max(values("run", "train/accuracy"))


def test_the_leaderboard_ranks_by_a_custom_metrics_mode():
    recall = "+metrics.recall={function:toys.recall,batch:{truth:target},output:{guess:prediction},kwargs:{label:1},mode:max}"
    train("-m", *POINTS, recall, "checkpoint.metric=val/recall", "optimizer.lr=1e-6,0.3", "run_dir=sweep")
    best, worst = csv.DictReader(Path("sweep/leaderboard.csv").read_text().splitlines())
    assert float(best["mean"]) > float(worst["mean"])
    run = Path("sweep", best["checkpoint"]).parents[1]
    train(f"resume={run}", "metrics.recall.mode=min")
    assert saved(run)["checkpoint"]["mode"] == "min"


def test_optuna_is_told_the_direction():
    command = ("search=optuna", "data=dates", "checkpoint.metric=val/bleu", "--cfg", "all", "--resolve")
    assert yaml.safe_load(train(*command, "-p", "hydra.sweeper").out)["direction"] == "maximize"


def test_defaults_do_not_follow_a_bare_name():
    own = shown(
        "model=custom",
        "model._target_=ordinary.LSTM",
        "optimizer=sgd",
        "+mine='${if_model:[ordinary.LSTM],1,0}'",
    )
    assert (own["optimizer"]["lr"], own["trainer"]["clip_norm"], own["mine"]) == (0.3, None, 1)
    assert own["parallel"]["find_unused_parameters"]


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("experiment=zaremba_small optimizer=adam", 0.003),
        ("experiment=multi30k optimizer=adamw", 0.001),
        ("experiment=ptb_fast optimizer=custom", None),
        ("experiment=ptb_fast optimizer=muon", 0.02),
        ("experiment=zaremba_small optimizer=adam optimizer.lr=7", 7),
    ],
)
def test_a_recipes_rate_stays_with_its_optimizer(overrides, rate):
    assert shown(*overrides.split())["optimizer"]["lr"] == rate


def an_experiment_that_names_classes():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(
        "# @package _global_\n"
        "optimizer: {_target_: torch.optim.RMSprop, lr: 0.05}\n"
        "scheduler: {_target_: steadytrain.optim.Linear}\n"
    )
    return ("experiment=own", "--config-dir", "mine")


@pytest.mark.parametrize("choice", ["optimizer=sgd", "optimizer=sgd optimizer.lr=1", "scheduler=cosine"])
def test_a_choice_that_the_experiments_class_would_overrule_is_refused(choice):
    error = refused("train", *choice.split(), *an_experiment_that_names_classes())
    assert f"would take the place of {choice.split()[0]}" in error


def test_that_holds_however_hydras_flag_is_spelt():
    experiment, _, folder = an_experiment_that_names_classes()
    for flag in (f"--config-dir={folder}",), ("-cd", folder):
        assert "would take the place of" in refused("train", "optimizer=sgd", experiment, *flag)


@pytest.mark.parametrize(("name", "keeps_the_rate"), [("RMSprop", True), ("SGD", False)])
def test_the_class_that_the_command_names_settles_it(name, keeps_the_rate):
    words = ("optimizer=sgd", f"optimizer._target_=torch.optim.{name}", *an_experiment_that_names_classes())
    optimizer = shown(*words)["optimizer"]
    assert optimizer["_target_"] == f"torch.optim.{name}"
    assert (optimizer["lr"] == 0.05) == keeps_the_rate


@pytest.mark.many_runs
def test_a_users_recipe_keeps_its_rate_too_in_a_sweep_and_in_fit():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/tuned.yaml").write_text("# @package _global_\noptimizer: {lr: 0.05}\n")
    run = (*OWN, "model._target_=ordinary.Assorted", "experiment=tuned", "trainer.max_epochs=1")
    train("-m", *run, "optimizer=adamw,sgd", "run_dir=sweep", "--config-dir", "mine")
    configs = [saved(path.parent)["optimizer"] for path in Path("sweep").glob("*/config.yaml")]
    assert {one["_target_"].rpartition(".")[2]: one["lr"] for one in configs} == {"AdamW": 0.05, "SGD": 0.3}
    assert steadytrain.fit(*run, "optimizer=sgd", config_dir="mine").config.optimizer.lr == 0.3


def sequential(optimizer):
    members = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
        lr_scheduler.CosineAnnealingLR(optimizer, 8),
    ]
    return lr_scheduler.SequentialLR(optimizer, members, [4])


TORCH = "torch.optim.lr_scheduler"
MEMBERS = f"[{{_target_:{TORCH}.LinearLR,start_factor:0.1,total_iters:4}},{{_target_:{TORCH}.CosineAnnealingLR,T_max:8}}]"


@pytest.mark.parametrize(
    ("name", "settings", "plain"),
    [
        (
            "OneCycleLR",
            "+scheduler.build.max_lr=0.5 +scheduler.build.total_steps=12",
            lambda one: lr_scheduler.OneCycleLR(one, 0.5, 12),
        ),
        (
            "SequentialLR",
            f"+scheduler.build.schedulers={MEMBERS} +scheduler.build.milestones=[4] scheduler.interval=step",
            sequential,
        ),
    ],
    ids=["OneCycleLR", "SequentialLR"],
)
def test_torchs_schedulers_give_torchs_values(name, settings, plain, monkeypatch):
    run = (
        *POINTS,
        "scheduler=torch",
        f"scheduler.build._target_={TORCH}.{name}",
        *settings.split(),
        SIGNALLER,
    )
    train(*run, "run_dir=run")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, rates = plain(optimizer), []
    for _ in range(12):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert values("run", "train/lr") == rates
    stop_and_resume(monkeypatch, 5, *run, like="run")


def test_torchs_plateau_takes_the_metrics_direction():
    plateau = (
        f"scheduler.build._target_={TORCH}.ReduceLROnPlateau",
        "+scheduler.build.patience=0",
        "+scheduler.metric=val/hits",
    )
    run = (*SCORED, "scheduler=torch", *plateau, "trainer.max_epochs=3", "run_dir=run")
    train(*run)
    assert set(values("run", "train/lr")) == {0.05}
    assert "nothing to do" in train(*run).err


def test_a_run_keeps_the_interval_that_it_recorded():
    run = (
        *POINTS,
        "scheduler=torch",
        f"scheduler.build._target_={TORCH}.StepLR",
        "+scheduler.build.step_size=1",
        "run_dir=run",
    )
    train(*run, "scheduler.interval=epoch")  # as the release recorded it
    assert "nothing to do" in train(*run).err


def test_annotations_written_as_strings_are_checked(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, str(Path.cwd())])
    Path("postponed.py").write_text(
        "from __future__ import annotations\nimport torch\nfrom steadytrain.contracts.settings import Count\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, width: Count | None, hint: OnlyForTypeCheckers, sizes: list['int']): ...\n"
    )
    run = ("train", *OWN, "model._target_=postponed.Net", "+model.hint=1")
    assert "model.width must be at least 1" in refused(*run, "+model.width=0", "+model.sizes=[1]")
    assert "each value a whole number" in refused(*run, "+model.width=1", "+model.sizes=[a]")
