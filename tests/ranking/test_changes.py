"""A setting is credited only with the scores that it has earned."""

import csv
import json
import math
from pathlib import Path

import pytest

import steadytrain
from helpers import POINTS, command, lines, record, train, values
from swept import jobs, leaderboard

BASE = (
    *POINTS,
    "trainer.max_epochs=4",
    "optimizer.lr=0.2",
    "+data.test={_target_:toys.Points,size:9,seed:2}",
)


def best_after(run, step):
    line = min(
        (line for line in lines(run, "epoch") if line["step"] > step), key=lambda line: line["val/loss"]
    )
    return {"metric": "val/loss", "value": line["val/loss"], "step": line["step"]}


def table(*folders):
    return list(csv.DictReader(command("table", *folders, "--format", "csv").out.splitlines()))


@pytest.mark.parametrize("way", ["branch", "resume"])
def test_a_worse_rate_does_not_inherit_the_earlier_best(way):
    train(*BASE, "run_dir=runs/parent")
    if way == "resume":
        train(*BASE, "until=12", "run_dir=runs/changed")
    train(
        *{"branch": ("branch=runs/parent@12", "run_dir=runs/changed"), "resume": ("resume=runs/changed",)}[
            way
        ],
        "optimizer.lr=30",
    )
    own, earlier = best_after("runs/changed", 12), "optimizer.lr=0.2 until step 12"
    assert (
        record("runs/changed")["best"]["step"] <= 12
        and own["value"] > 2 * record("runs/changed")["best"]["value"]
    )

    (listed,) = json.loads(command("runs", "runs/changed", "--json").out)
    assert listed["best"] == own and f"{own['value']:.5g} at {own['step']}" in command("runs", "runs").out
    _, row = table("runs")
    assert (row["optimizer.lr"], row["earlier"], float(row["val/loss"]), row["test/loss"]) == (
        "30",
        earlier,
        own["value"],
        "",
    )
    (line,) = (line for line in lines("runs/changed", "epoch") if line["step"] == own["step"])
    (result,) = steadytrain.results("runs/changed")
    assert result["val/accuracy"] == line["val/accuracy"] and not result.keys() & {"test/loss", "best/value"}
    assert (
        f"best val/loss is {own['value']:.5g}, at step {own['step']}" in command("report", "runs/changed").out
    )
    recall = (
        "+metrics.r={function:toys.recall,batch:{truth:target},output:{guess:prediction},kwargs:{label:0}}"
    )
    assert json.loads(command("evaluate", "runs/changed", recall).out)["val/loss"] == own["value"]


@pytest.mark.parametrize(("scheduler", "counts"), [("constant", False), ("cosine", True)])
def test_a_longer_run_keeps_its_past_unless_that_bends_the_schedule(scheduler, counts):
    train(*BASE, f"scheduler={scheduler}", "trainer.max_epochs=1", "run_dir=run")
    train("resume=run", "trainer.max_epochs=2", "trainer.log_every=2", "+policy=early_stop")
    stretched = [
        0.2 * (1 + math.cos(math.pi * (step - 1) / 12)) / 2 if counts else 0.2 for step in (8, 10, 12)
    ]
    assert values("run", "train/lr")[6:] == pytest.approx(stretched)
    train("resume=run", "optimizer.lr=9")  # The run has ended, so this takes no step.
    assert "val/loss" not in steadytrain.results("run")[0]
    train("resume=run", "optimizer.lr=0.2")
    assert steadytrain.results("run")[0]["val/loss"] == record("run")["best"]["value"]
    assert steadytrain.results("run")[0]["earlier"] == (
        "trainer.max_epochs=1 until step 6" if counts else None
    )


@pytest.mark.many_runs
def test_halving_and_its_leaderboard_judge_branches_by_their_own_steps():
    train(*BASE, "run_dir=parent")
    train(
        "-m",
        "search=halving",
        "branch=parent@12",
        "optimizer.lr=60.0,8.0",
        "hydra.sweeper.first_steps=3",
        "run_dir=sweep",
    )
    (slower,), (faster,) = (jobs("sweep", f"++optimizer.lr={rate}") for rate in (8.0, 60.0))
    first, second = leaderboard("sweep")
    assert (first["optimizer.lr"], float(first["mean"])) == ("8.0", best_after(slower, 12)["value"])
    train("branch=parent@12", "optimizer.lr=60", "trainer.max_steps=15", "run_dir=cut")
    assert float(second["mean"]) == best_after("cut", 12)["value"] > record(faster)["best"]["value"]


@pytest.mark.many_runs
def test_a_job_that_was_resumed_with_another_rate_is_ranked_under_that():
    train("-m", *BASE, "optimizer.lr=0.2,20,30", "until=12", "run_dir=sweep")
    (job,) = jobs("sweep", "optimizer.lr=0.2")
    train(f"resume={job}", "optimizer.lr=30")
    assert "Reproduce" not in command("report", "sweep").out
    changed, *others = leaderboard("sweep")
    assert (changed["optimizer.lr"], changed["earlier"]) == ("30", "optimizer.lr=0.2 until step 12")
    assert float(changed["mean"]) == best_after(job, 12)["value"]
    assert {(row["optimizer.lr"], row["earlier"], row["difference"]) for row in others} == {
        ("20", "", ""),
        ("30", "", ""),
    }
    assert b"last val/loss" in Path("sweep/events.out.tfevents.0.hparams").read_bytes()


def test_a_watchers_best_has_a_curve_and_can_be_tested_afterwards():
    ruin = ("+policy=schedule", "policy.schedule.epoch2value_multiplier={3:200}")
    train(*BASE, *ruin, "trainer.validate=false", "checkpoint.keep_last=9", "run_dir=run")
    watched = [json.loads(line) for line in command("watch", "run", "--all").out.splitlines()]
    assert "last weights" in command("table", "run").out
    tested = json.loads(command("evaluate", "run", "--split", "test").out)
    assert tested["step"] == min(watched, key=lambda line: line["val/loss"])["step"] < 24
    assert (
        float(table("run")[0]["test/loss"]) == tested["test/loss"]
        and "last weights" not in command("table", "run").out
    )
    command("plot", "run", "--tag", "val/loss", "--output", "watched.svg")
