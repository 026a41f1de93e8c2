"""A repeated sweep passes over its finished jobs unseen, but misses no change."""

from pathlib import Path

import pytest

from helpers import POINTS, train
from swept import jobs, leaderboard

MINE = "# @package _global_\nseed: ${oc.decode:${oc.env:MY_SEED}}\nmodel:\n  dropout: ${optimizer.lr}\n"
SWEEP = ("-m", *POINTS, "trainer.max_steps=1", "experiment=mine", "run_dir=sweep")


def sweep(*more, expect=0):
    return train(*SWEEP, "optimizer.lr=0.1,0.2", *more, "--config-dir", "mine", expect=expect).err


@pytest.fixture(autouse=True)
def _experiment(monkeypatch):
    monkeypatch.setenv("MY_SEED", "1")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text(MINE)


@pytest.mark.many_runs
def test_no_job_is_launched_until_a_config_file_changes():
    sweep()
    before, said = leaderboard("sweep"), sweep()
    assert "Launching" not in said and said.count("nothing to do") == 2 and leaderboard("sweep") == before
    Path("mine/experiment/mine.yaml").write_text(MINE + "  layers: 1\n")
    assert sweep(expect=2).count("another config: model.layers: 2 -> 1") == 2


@pytest.mark.many_runs
def test_jobs_from_before_and_after_an_edit_are_not_ranked_together_in_silence():
    words, flags = (*SWEEP, "optimizer=sgd,adamw"), ("--config-dir", "mine")
    assert "Caution" not in train(*words, "optimizer.lr=0.1", *flags).out
    Path("mine/experiment/mine.yaml").write_text(MINE + "  layers: 1\n")
    summary = train(*words, "optimizer.lr=0.2", *flags).out
    assert "configs differ in model.dropout; model.layers." in summary  # the first follows the rate


@pytest.mark.many_runs
def test_a_variable_and_an_edit_in_one_job_are_noticed(monkeypatch):
    sweep()
    monkeypatch.setenv("MY_SEED", "2")
    assert sweep(expect=2).count("seed: 1 -> 2") == 2
    monkeypatch.setenv("MY_SEED", "1")
    config = jobs("sweep")[1] / "config.yaml"
    config.write_text(config.read_text().replace("log_every: 1", "log_every: 2"))
    said = sweep(expect=1)
    assert "Launching 1 jobs" in said and "has been edited" in said


@pytest.mark.many_runs
def test_groups_references_and_hydras_own_settings_are_passed_over_too():
    more = ("optimizer=sgd,adamw", "model.hidden_size=${data.batch_size}")
    Path("mine/experiment/mine.yaml").write_text(MINE + "hydra: {sweeper: {params: {seed: '0,1'}}}\n")
    assert sweep(*more, "hydra.sweeper.max_batch_size=5").count("Launching") == 2
    assert "Launching" not in sweep(*more) and len(jobs("sweep")) == 8
