import random
import shutil
import sys
import time
from fractions import Fraction
from pathlib import Path

import pytest

from helpers import (
    LANGUAGE,
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    command,
    fingerprint,
    lines,
    record,
    refused,
    train,
    wait_until,
)
from steadytrain.sweeps.halving import pauses, survivors
from swept import jobs, leaderboard, start

# 30 steps, of which 6 make an epoch.
BASE = (
    *POINTS,
    "trainer.max_epochs=5",
    "model.dropout=0.1",
    "scheduler=cosine",
    "checkpoint.every_steps=2",
    SIGNALLER,
    "+policy.trace._target_=toys.StepTrace",
)
HALVING = ("-m", "search=halving", *BASE)
RATES = ("0.001", "0.01", "0.03", "0.1", "0.5", "9.0")
GRID = (*HALVING, f"optimizer.lr={','.join(RATES)}")


def choices(sweep):
    return [(row["optimizer.lr"], row["dropped_at"]) for row in leaderboard(sweep)]


def steps_taken(job):
    return list(map(int, (job / "steps.txt").read_text().split()))


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halved")
    return folder, train(*GRID, f"run_dir={folder}").out


def test_the_rounds_of_27_settings_take_a_ninth_of_the_steps():
    third = Fraction(1, 3)
    assert (survivors(27, third), pauses(Fraction(270, 27), third, 3)) == ([9, 3, 1], [10, 30, 90])
    assert [survivors(count, third) for count in (1, 2, 5)] == [[], [1], [2, 1]]
    assert survivors(3, Fraction(99, 100)) == [2, 1]


@pytest.mark.many_runs
def test_the_winner_is_its_lone_run_and_no_step_is_repeated(halved):
    folder, summary = halved
    assert [step for _, step in choices(folder)] == ["", "10", "4", "4", "4", "4"]
    for rate, step in choices(folder):
        (job,) = jobs(folder, f"optimizer.lr={rate}")
        assert steps_taken(job) == list(range(1, int(step or 30) + 1))
        assert record(job)["status"] == ("paused" if step else "completed")
    rate = choices(folder)[0][0]
    train(*BASE, f"optimizer.lr={rate}", "run_dir=alone")
    assert_same_run("alone", *jobs(folder, f"optimizer.lr={rate}"))
    assert f"Winner: optimizer.lr={rate}," in summary
    assert summary.splitlines()[-1].startswith("One repeat cannot tell")


@pytest.mark.many_runs
def test_the_choices_are_those_that_whole_runs_give(halved):
    scores = {}
    for rate in RATES:
        train(*BASE, f"optimizer.lr={rate}", "trainer.validate_every=2", f"run_dir={rate}")
        at = {line["step"]: line["val/loss_step"] for line in lines(rate) if "val/loss_step" in line}
        scores[rate] = {"4": at[4], "10": min(at[6], at[10]), "": record(rate)["best"]["value"]}
    first = sorted(RATES, key=lambda rate: scores[rate]["4"])
    order = [*sorted(first[:2], key=lambda rate: scores[rate]["10"]), *first[2:]]
    assert [rate for rate, _ in choices(halved[0])] == order
    for row in leaderboard(halved[0])[1:]:
        own, winners = (scores[rate][row["dropped_at"]] for rate in (row["optimizer.lr"], order[0]))
        assert (float(row["mean"]), float(row["difference"])) == (own, own - winners)


@pytest.mark.many_runs
def test_repeating_it_starts_no_job_and_a_dropped_one_can_be_continued(halved):
    shutil.copytree(halved[0], "sweep")
    rate, trust = choices("sweep")[-2][0], "trust=true"
    (job,) = jobs("sweep", f"optimizer.lr={rate}")
    train(f"resume={job}", trust)
    train(*BASE, f"optimizer.lr={rate}", "run_dir=alone")
    assert_same_run("alone", job)
    assert "Launching" not in train(*GRID, "run_dir=sweep", trust).err
    assert choices("sweep") == [
        choices(halved[0])[0],
        (rate, ""),
        *(one for one in choices(halved[0])[1:] if one[0] != rate),
    ]


@pytest.mark.processes
def test_it_makes_the_same_choices_after_kills_in_every_round(halved):
    for name, step, code in ("SIGKILL", 3, -9), ("SIGTERM", 4, 143), ("SIGKILL", 9, -9), ("SIGKILL", 21, -9):
        Process("train", *GRID, "run_dir=sweep", SIGNAL=name, SIGNAL_AT=step).wait(code)
        command("report", "sweep")
    train(*GRID, "run_dir=sweep")
    assert leaderboard("sweep") == leaderboard(halved[0])
    for job in jobs("sweep"):
        assert_same_run(job, halved[0] / job.name)


@pytest.mark.processes
def test_it_makes_the_same_choices_after_kills_at_any_moment(halved):
    moments, kills = random.Random(0), 0
    while not Path("sweep/leaderboard.csv").exists():
        process = Process("train", *GRID, "run_dir=sweep")
        wait_until(lambda process=process: "Run folder" in process.output or "Winner" in process.output)
        time.sleep(moments.uniform(0, 0.8))
        process.kill()
        kills += 1
    train(*GRID, "run_dir=sweep")
    assert kills > 1 and leaderboard("sweep") == leaderboard(halved[0])


@pytest.mark.processes
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_each_launcher_makes_the_same_choices(launcher, halved):
    assert start(*GRID, f"launcher={launcher}").wait(400) == 0
    assert leaderboard("sweep") == leaderboard(halved[0])
    for job in jobs("sweep"):
        assert_same_run(job, halved[0] / job.name)


@pytest.mark.many_runs
def test_repeats_go_on_together_and_a_lost_job_costs_only_itself():
    summary = train(*HALVING, "optimizer.lr=-1,1e30,0.01,0.3", "seed=0,1", "run_dir=sweep", expect=1).out
    assert choices("sweep") == [("0.3", ""), ("0.01", "10")]
    assert [
        record(job)["step"] for job in jobs("sweep", "optimizer.lr=0.01") + jobs("sweep", "optimizer.lr=0.3")
    ] == [
        10,
        10,
        30,
        30,
    ]
    assert [row["count"] for row in leaderboard("sweep")] == ["2", "2"]
    assert (summary.count("failed: "), summary.count("diverged: ")) == (2, 2)


@pytest.mark.many_runs
def test_a_job_that_fails_as_it_starts_again_costs_only_itself(monkeypatch):
    sweep = (
        *HALVING,
        "model._target_=toys.picky_mlp",
        "model.hidden_size=2,32",
        "optimizer.lr=0.3",
        "run_dir=sweep",
    )
    train(*sweep, "until=10")
    monkeypatch.setenv("FAIL_WITH_SIZE", "32")
    summary = train(*sweep, expect=1).out
    monkeypatch.delenv("FAIL_WITH_SIZE")
    assert "Winner: model.hidden_size=32," in train(*sweep).out
    assert (
        "failed: model.hidden_size=32: MemoryError" in summary and "Winner: model.hidden_size=2," in summary
    )


@pytest.mark.many_runs
def test_a_finished_setting_takes_no_place_and_a_poor_one_no_rank():
    grid = ("scheduler=constant", "optimizer.lr=0.3,0.001", "trainer.max_epochs=1,5")
    train(*HALVING, *grid, "hydra.sweeper.first_steps=6", "run_dir=sweep")
    rows = [
        (row["optimizer.lr"], row["trainer.max_epochs"], row["dropped_at"]) for row in leaderboard("sweep")
    ]
    assert rows[:2] == [("0.3", "5", ""), ("0.3", "1", "")]
    assert sorted(rows[2:]) == [("0.001", "1", "6"), ("0.001", "5", "6")]


def test_two_criteria_are_refused():
    assert "the same checkpoint.metric" in refused(
        "train", *HALVING, "checkpoint.metric=val/loss,val/accuracy"
    )


@pytest.mark.many_runs
def test_the_next_best_takes_the_place_of_a_winner_that_diverges():
    late = ("+policy=schedule", "policy.schedule.epochs=[3]", "scheduler=constant", "optimizer.lr=0.1")
    sweep = (*HALVING, *late, "policy.schedule.multiplier=1e32,1", "run_dir=sweep")
    for _ in range(2):
        assert "Winner: policy.schedule.multiplier=1," in train(*sweep, expect=3).out
        assert sorted(record(job)["status"] for job in jobs("sweep")) == ["completed", "diverged"]


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "criterion",
    [
        ("checkpoint.metric=val/accuracy",),
        ("checkpoint.metric=val/loss_step", "trainer.validate_every=7"),
        ("checkpoint.metric=train/loss", "trainer.validate=false"),
    ],
)
def test_any_criterion_is_scored_at_the_pause(criterion):
    train(*HALVING, *criterion, "optimizer.lr=1e-5,0.3", "hydra.sweeper.first_steps=5", "run_dir=sweep")
    assert choices("sweep") == [("0.3", ""), ("1e-05", "5")]
    train(*BASE, *criterion, "optimizer.lr=0.3", "run_dir=alone")
    assert_same_run("alone", *jobs("sweep", "optimizer.lr=0.3"))


@pytest.mark.many_runs
def test_scoring_leaves_a_language_models_state_and_averages_alone():
    base = (*LANGUAGE, "optimizer=adamw", "+policy=ema", "trainer.log_samples=1")
    train(
        "-m",
        "search=halving",
        *base,
        "optimizer.lr=0.001,0.003",
        "hydra.sweeper.first_steps=3",
        "run_dir=sweep",
    )
    train(*base, rate := f"optimizer.lr={choices('sweep')[0][0]}", "run_dir=alone")
    (winner,) = jobs("sweep", rate)
    assert_same_run("alone", winner)
    command("verify", winner)


@pytest.mark.many_runs
def test_the_rounds_follow_the_longest_run_and_a_branchs_start():
    train(*HALVING, "optimizer.lr=0.1", "data.batch_size=90,16", "run_dir=sizes")
    assert [*record(*jobs("sizes", "data.batch_size=16"))["scores"]] == ["0", "10"]
    train(*BASE, "run_dir=parent")
    train("-m", "search=halving", "branch=parent@12", "optimizer.lr=1e-6,0.2", "run_dir=sweep")
    assert choices("sweep") == [("0.2", ""), ("1e-06", "18")]


@pytest.mark.many_runs
def test_until_pauses_it_and_a_later_first_round_reuses_what_is_done(halved):
    assert "Ahead at step 7: " in train(*GRID, "until=7", "run_dir=sweep").out
    assert [row["paused_at"] for row in leaderboard("sweep")] == ["7", "7", "", "", "", ""]
    train(*GRID, "run_dir=sweep")
    assert choices("sweep") == choices(halved[0])
    train(*GRID, "hydra.sweeper.first_steps=8", "hydra.sweeper.keep=0.2", "run_dir=sweep")
    assert [step for _, step in choices("sweep")] == ["", "", "", "8", "8", "8"]
    assert all(steps_taken(job) == list(range(1, record(job)["step"] + 1)) for job in jobs("sweep"))


@pytest.mark.many_runs
def test_it_stops_where_a_changed_config_would_mix_scores():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text("# @package _global_\nseed: 1\n")
    sweep = (*HALVING, "experiment=mine", "run_dir=sweep")
    train(*sweep, "optimizer.lr=0.01,0.1", "until=10", "--config-dir", "mine")
    Path("mine/experiment/mine.yaml").write_text("# @package _global_\nseed: 2\n")
    before = [fingerprint(job) for job in jobs("sweep")]
    said = train(*sweep, "optimizer.lr=0.01,0.1", "--config-dir", "mine", expect=2).err
    assert "seed: 1 -> 2" in said and "Halving stops here" in said
    assert [fingerprint(job) for job in jobs("sweep")] == before


def test_it_needs_no_plugin_of_hydras(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hydra_plugins")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [one for one in sys.path if not Path(one, "hydra_plugins").exists()])
    train(*HALVING, "trainer.max_steps=1", "run_dir=sweep")
    assert len(leaderboard("sweep")) == 1
    del sys.modules["hydra_plugins"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-m", "hydra.sweeper.keep=3"), "keep must be a share between 0 and 1"),
        (("-m", "hydra.sweeper.keep=half"), "keep must be a share between 0 and 1"),
        (("-m", "hydra.sweeper.first_steps=0.1"), "first_steps must be a whole number"),
        (("-m", "optimizer.lr=interval(0.1,1)"), "use search=optuna"),
        (("-m", "seed=range(10001)"), "10,001 jobs"),
        ((), "Add -m"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message):
    assert message in refused("train", *words[:1], "search=halving", *POINTS, *words[1:], "run_dir=sweep")
    assert not Path("sweep").exists()


@pytest.mark.many_runs
def test_runs_of_unknown_length_need_first_steps():
    stream = [one for one in HALVING if not one.startswith(("+data.train", "scheduler"))]
    sweep = (
        *stream,
        "+data.train={_target_:toys.Stream,size:90}",
        "model.input_size=4",
        "optimizer.lr=0.01,0.3",
        "run_dir=sweep",
    )
    assert "hydra.sweeper.first_steps" in refused("train", *sweep)
    train(*sweep, "hydra.sweeper.first_steps=4")
    assert choices("sweep") == [("0.3", ""), ("0.01", "4")]
