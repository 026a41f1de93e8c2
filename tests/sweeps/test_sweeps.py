import os
import shlex
import signal
import sqlite3
import statistics
from pathlib import Path

import joblib
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugins.hparams import metadata

from helpers import (
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    command,
    fingerprint,
    record,
    refused,
    train,
    wait_until,
)
from swept import jobs, leaderboard, start

BASE = (*POINTS, "model.dropout=0.1", "checkpoint.every_steps=2", SIGNALLER)
GRID = ("-m", *BASE, "optimizer.lr=0.01,0.3", "seed=0,1,2")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, train(*GRID, f"run_dir={folder}").out


@pytest.mark.many_runs
def test_a_sweep_ends_with_a_ranking_and_a_command_that_reproduces_the_winner(whole):
    folder, summary = whole
    for row, lr in zip(leaderboard(folder), ("0.3", "0.01"), strict=True):
        scores = [
            record(job)["best"]["value"]
            for job in jobs(folder)
            if f"lr: {lr}\n" in (job / "config.yaml").read_text()
        ]
        assert (row["optimizer.lr"], row["count"]) == (lr, "3")
        assert (float(row["mean"]), float(row["std"])) == pytest.approx(
            (statistics.mean(scores), statistics.stdev(scores))
        )
    winner = min(jobs(folder), key=lambda job: record(job)["best"]["value"])
    assert f"Checkpoint: {winner}/checkpoints/step_" in summary
    command(*shlex.split(summary.split("Reproduce: ")[1].splitlines()[0])[1:], "run_dir=alone")
    assert_same_run(winner, "alone")


@pytest.mark.many_runs
def test_a_difference_is_paired_over_the_seeds(whole):
    folder, summary = whole
    slow, fast = (
        [record(job)["best"]["value"] for job in jobs(folder, f"optimizer.lr={lr}")] for lr in (0.01, 0.3)
    )
    winner, other = leaderboard(folder)
    assert list(other)[:8] == ["rank", "optimizer.lr", "metric", "mean", "std", "count", "lost", "checkpoint"]
    assert (winner["difference"], other["pairs"]) == ("", "3")
    assert [float(other[column]) for column in ("difference", "ci_low", "ci_high")] == pytest.approx(
        [statistics.mean(slow) - statistics.mean(fast), *stats.ttest_rel(slow, fast).confidence_interval()]
    )
    assert "Winner: optimizer.lr=0.3, with" in summary
    assert summary.splitlines()[-1].startswith("Every other setting can be told apart")


def test_hparams_has_the_swept_keys(whole):
    sessions = set()
    for job in jobs(whole[0]):
        *_, event = EventFileLoader(str(job / "tensorboard" / "events.out.tfevents.0.hparams")).Load()
        started = metadata.parse_session_start_info_plugin_data(
            event.summary.value[0].metadata.plugin_data.content
        )
        sessions.add(tuple(sorted((key, value.number_value) for key, value in started.hparams.items())))
    assert sessions == {(("optimizer.lr", lr), ("seed", seed)) for lr in (0.01, 0.3) for seed in range(3)}


@pytest.mark.processes
@pytest.mark.parametrize(("name", "code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_sweep_stopped_in_job_3_ends_like_one_that_was_not(name, code, whole):
    Process("train", *GRID, "run_dir=sweep", SIGNAL=name, SIGNAL_AT=7, ONLY_IN="seed-2").wait(code)
    assert len(jobs("sweep")) == 3
    assert "seed=2" in command("report", "sweep").out
    assert "val/loss" in Path("sweep/report.html").read_text()
    log = train(*GRID, "run_dir=sweep").err
    assert (log.count("nothing to do"), log.count("Resuming from step")) == (2, 1)
    assert leaderboard("sweep") == leaderboard(whole[0])


@pytest.mark.many_runs
def test_widening_the_grid_reuses_what_is_done():
    train("-m", *BASE, "seed=1", "optimizer.lr=1e-1", "run_dir=sweep")
    (done,) = jobs("sweep")
    before = fingerprint(done / "checkpoints")
    train("-m", *BASE, "optimizer.lr=0.2,0.1", "seed=0,1", "run_dir=sweep")
    assert (len(jobs("sweep")), fingerprint(done / "checkpoints")) == (4, before)
    assert "sweep's folder" in refused("train", *BASE, "run_dir=sweep")


def test_a_failed_job_costs_only_itself():
    summary = train("-m", *BASE, "optimizer.lr=-1,1e30,0.1", "run_dir=sweep", expect=1).out
    assert [row["optimizer.lr"] for row in leaderboard("sweep")] == ["0.1"]
    assert "failed: optimizer.lr=-1: optimizer.lr must be above 0" in summary
    assert "diverged: optimizer.lr=1e+30: non-finite" in summary
    train("-m", *BASE, "optimizer.lr=1e30,0.1", "run_dir=sweep", expect=3)


def test_a_formula_stays_text():
    train("-m", *BASE, "task.target_key=-2+3,@SUM,-0.5x", "run_dir=sweep")
    assert sorted(row["task.target_key"] for row in leaderboard("sweep")) == ["'-0.5x", "'-2+3", "'@SUM"]


@pytest.mark.processes
def test_joblib_saves_its_jobs_on_ctrl_c_and_gives_the_same_ranking(whole):
    process = start(*GRID, "launcher=joblib", HOLD_AT="5")
    wait_until(lambda: len(list(Path().glob("holding-*"))) == 2)
    os.killpg(process.pid, signal.SIGINT)
    wait_until(Path("sweep/.jobs/stop").exists)
    Path("go").touch()
    assert process.wait(120) == 130
    assert [(record(job)["status"], record(job)["step"]) for job in jobs("sweep")] == [("interrupted", 5)] * 2
    assert start(*GRID, "launcher=joblib").wait(300) == 0
    assert leaderboard("sweep") == leaderboard(whole[0])


@pytest.mark.processes
def test_joblib_shares_out_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert start("-m", *BASE, "seed=0,1", "launcher=joblib").wait(300) == 0
    assert {record(job)["provenance"]["threads"] for job in jobs("sweep")} == {
        max(1, joblib.cpu_count() // 2)
    }


@pytest.mark.processes
def test_submitit_requeues_a_preempted_job():
    assert (
        start(
            "-m",
            *BASE,
            "seed=0,1",
            "launcher=submitit_local",
            SIGNAL="SIGUSR2",
            SIGNAL_AT="5",
            ONLY_IN="seed-1",
        ).wait(300)
        == 0
    )
    train(*BASE, "seed=1", "run_dir=alone")
    (preempted,) = (job for job in jobs("sweep") if "seed-1" in job.name)
    assert [resume["step"] for resume in record(preempted)["resumes"]] == [5]
    assert_same_run("alone", preempted)


@pytest.mark.processes
def test_optuna_outlives_a_diverged_trial_and_reopens_its_study():
    search = (
        "-m",
        *BASE,
        "search=optuna",
        "optimizer.lr=choice(0.1,1e30)",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.sampler.seed=0",
    )
    assert [start(*search).wait(300) for _ in range(2)] == [3, 3]
    with sqlite3.connect("sweep/optuna.db") as database:
        scores = [value for (value,) in database.execute("select value from trial_values")]
    assert len(scores) == 8
    assert (min(scores), max(scores)) == (float(leaderboard("sweep")[0]["mean"]), float("inf"))


@pytest.mark.many_runs
def test_a_refused_command_leaves_no_mark_on_the_ranking():
    sweep = ("-m", *BASE, "+policy=ema", "+policy=loss_stop", "seed=0,1", "run_dir=sweep")
    train(*sweep, "+sed=3", expect=2)
    assert "failed" not in train(*sweep).out
    train(f"resume={jobs('sweep')[0]}", "trainer.max_epochs=3")
    assert "another config" in train(*sweep, expect=1).err
    rows = {(row["trainer.max_epochs"], row["count"], row["lost"]) for row in leaderboard("sweep")}
    assert rows == {("3", "1", "0"), (str(record(jobs("sweep")[1])["epoch"] + 1), "1", "0")}
