import random
import shutil
from pathlib import Path

import pytest
import torch

from helpers import (
    DATES,
    LANGUAGE,
    POINTS,
    SIGNALLED,
    SIGNALLER,
    assert_same_run,
    command,
    drop_config_copy,
    fingerprint,
    lines,
    record,
    refused,
    state,
    train,
    values,
)

TWO_EPOCHS = (
    *LANGUAGE,
    "trainer.max_epochs=2",
    "trainer.steps_per_epoch=5",
    "trainer.accumulate=2",
    SIGNALLER,
)


def interrupt_at(monkeypatch, steps, *overrides, run="stopped"):
    """Signals the run after each of the steps, and repeats its command until it ends."""
    monkeypatch.setenv("SIGNAL_AT", ",".join(map(str, steps)))
    stops = 0
    while train(*overrides, f"run_dir={run}", expect=None).code == SIGNALLED:
        stops += 1
        assert stops <= len(steps)
    monkeypatch.delenv("SIGNAL_AT")
    return stops


@pytest.mark.many_runs
def test_a_stop_at_every_step_of_two_epochs(monkeypatch):
    train(*TWO_EPOCHS, "run_dir=straight")
    for step in range(1, 11):
        monkeypatch.setenv("SIGNAL_AT", str(step))
        train(*TWO_EPOCHS, f"run_dir=at{step}", expect=SIGNALLED)
        assert (record(f"at{step}")["status"], record(f"at{step}")["step"]) == ("interrupted", step)
        train(f"resume=at{step}")
        assert_same_run("straight", f"at{step}")


@pytest.mark.many_runs
def test_across_the_ntasgd_switch(monkeypatch):
    overrides = (
        *TWO_EPOCHS,
        "trainer.max_epochs=8",
        "trainer.steps_per_epoch=2",
        "optimizer.n=1",
        "optimizer.rule=window",
    )
    train(*overrides, "run_dir=straight")
    switch = 2 * (values("straight", "optimizer/averaging").index(1) + 1)
    assert interrupt_at(monkeypatch, range(switch - 1, switch + 3), *overrides) == 4
    assert_same_run("straight", "stopped")


OPTIMIZERS = [
    "adamw",
    "adam",
    "sgd optimizer.momentum=0.5",
    "asgd optimizer.start_step=4",
    "ntasgd optimizer.n=1 optimizer.rule=window",
    "muon",
]
SCHEDULERS = [
    "constant scheduler.warmup_steps=8",
    "step scheduler.step_size=1",
    "cosine scheduler.warmup_steps=3",
    "linear",
    "noam scheduler.warmup_steps=4",
    "plateau scheduler.patience=0 scheduler.rtol=0.5",
    "torch scheduler.interval=step scheduler.build._target_=torch.optim.lr_scheduler.ExponentialLR +scheduler.build.gamma=0.9",
]
POLICIES = [
    "constant policy.constant.target=optimizer.weight_decay policy.constant.initial=0.01",
    "exponential policy.exponential.by=step",
    "schedule policy.schedule.multiplier=0.5 policy.schedule.epochs=[1,2]",
    "switch policy.switch.target=model.dropout policy.switch.epoch_to_value={1:0.5}",
    "function policy.function.function=toys.halving policy.function.args=[0.01]",
    "plateau policy.plateau.patience=0 policy.plateau.rtol=0.5 policy.plateau.atol=9",
    "loss_stop policy.loss_stop.max_ratio=0.5",
    "early_stop policy.early_stop.patience=2 policy.early_stop.min_delta=9",
    "time_limit policy.time_limit.minutes=1000",
    "arrays",
    "ema",
]


@pytest.mark.many_runs
@pytest.mark.parametrize("seed", range(len(POLICIES)))
def test_combinations_of_optimizer_scheduler_and_policy(seed, monkeypatch):
    draw, policy = random.Random(seed), POLICIES[seed]
    optimizer = "adamw" if policy == "ema" else OPTIMIZERS[seed % len(OPTIMIZERS)]
    base = draw.choice([(*POINTS, "model.dropout=0.2", "+data.train.jitter=0.1"), DATES])
    chosen = f"optimizer={optimizer} scheduler={SCHEDULERS[seed % len(SCHEDULERS)]} +policy={policy}".split()
    overrides = (
        *base,
        *chosen,
        "trainer.max_epochs=4",
        "+policy.counter._target_=toys.Counter",
        SIGNALLER,
        f"seed={seed}",
    )
    train(*overrides, "run_dir=straight")
    assert (
        interrupt_at(monkeypatch, draw.sample(range(1, record("straight")["step"] + 1), 2), *overrides) == 2
    )
    assert_same_run("straight", "stopped")


def test_a_stop_during_validation(monkeypatch):
    run = (*POINTS, "data.allow_overlap=true")  # or start-up would read that sample, to compare the splits
    train(*run, "run_dir=straight")
    monkeypatch.setenv("SIGNAL_AT_SAMPLE", "1:20")
    train(*run, "run_dir=stopped", expect=SIGNALLED)
    assert (record("stopped")["step"], lines("stopped", "epoch")) == (6, [])
    monkeypatch.delenv("SIGNAL_AT_SAMPLE")
    train("resume=stopped")
    assert_same_run("straight", "stopped")


@pytest.mark.processes
def test_loader_workers_change_nothing(monkeypatch):
    overrides = (*POINTS, "+data.train.jitter=0.5", "model.dropout=0.2", SIGNALLER)
    train(*overrides, "run_dir=straight")
    assert interrupt_at(monkeypatch, [4, 6], *overrides, "data.num_workers=2") == 2
    assert_same_run("straight", "stopped")


@pytest.mark.many_runs
@pytest.mark.parametrize("dataset", ["StatefulStream", "Stream"])
def test_iterable_datasets(dataset, monkeypatch):
    overrides = (
        *POINTS,
        f"data.train._target_=toys.{dataset}",
        "~data.train.seed",
        "model.input_size=4",
        SIGNALLER,
    )
    train(*overrides, "run_dir=straight")
    assert [line["step"] for line in lines("straight", "epoch")] == [6, 12]
    assert interrupt_at(monkeypatch, [2, 6, 9], *overrides) == 3
    assert_same_run("straight", "stopped")


def test_resuming_seeks(monkeypatch):
    train(*POINTS, "data.shuffle=false", "trainer.max_steps=4", "run_dir=run")
    monkeypatch.setenv("TRACE_READS", "reads")
    train("resume=run", "trainer.max_steps=6")
    read = {int(line.split()[1]) for line in Path("reads").read_text().splitlines() if line.startswith("0 ")}
    assert read - {0} == set(range(64, 90))  # sample 0 gives the model its input size


@pytest.mark.many_runs
@pytest.mark.parametrize("limit", ["trainer.max_epochs=1", "trainer.max_steps=7"])
def test_an_extended_run_equals_a_longer_one(limit):
    overrides = (
        *TWO_EPOCHS,
        "+policy=plateau",
        "policy.plateau.patience=0",
        "scheduler=plateau",
        "trainer.max_epochs=3",
    )
    train(*overrides, "run_dir=straight")
    train(*overrides, limit, "run_dir=extended")
    train("resume=extended", "trainer.max_epochs=3", "trainer.max_steps=null")
    assert_same_run("straight", "extended")


@pytest.mark.many_runs
def test_overrides_on_resume_take_effect_and_are_recorded():
    train(*POINTS, "optimizer.lr=0.2", "trainer.max_epochs=1", "run_dir=run")
    train(
        "resume=run",
        "trainer.max_epochs=2",
        "optimizer.lr=0.05",
        "optimizer.momentum=0.5",
        "trainer.log_every=2",
    )
    train(
        "resume=run", "trainer.max_epochs=3", "+policy=switch", "policy.switch.epoch_to_value={2:0.01,3:0.02}"
    )
    train("resume=run", "trainer.max_epochs=4", "policy.switch.epoch_to_value={2:0.03}")
    train("resume=run", "trainer.max_epochs=5", "policy.switch=null")
    assert values("run", "train/lr") == [0.2] * 6 + [0.05] * 3 + [0.01] * 3 + [0.03] * 3 + [0.05] * 3
    assert state("run")["shared"]["optimizer"]["param_groups"][0]["momentum"] == 0.5
    first = record("run")["resumes"][0]
    assert (first["step"], first["changes"]["optimizer.lr"]) == (6, {"from": 0.2, "to": 0.05})


@pytest.fixture
def finished():
    Path("book.txt").write_text("one two three four five\n" * 80)
    overrides = (
        *LANGUAGE[:1],
        *LANGUAGE[2:],
        "data=text",
        "~data.paragraphs",
        "data.path=book.txt",
        "trainer.max_epochs=1",
    )
    train(*overrides, "run_dir=run")
    return overrides


@pytest.mark.many_runs
def test_what_cannot_change_is_refused_by_name(finished):
    before = fingerprint("run")
    for override in (
        "model.hidden_size=9",
        "seed=1",
        "data.batch_size=3",
        "optimizer=adam",
        "optimizer.lrr=1",
    ):
        assert override.split("=")[0] in refused("train", "resume=run", override)
    assert "optimizer.lr: 20.0 -> 1" in refused("train", *finished, "optimizer.lr=1", "run_dir=run")
    assert "nothing to do" in train(*finished, "run_dir=run").err
    Path("book.txt").write_text("other words here\n" * 80)
    assert "book.txt" in refused("train", "resume=run", "trainer.max_epochs=2")
    assert fingerprint("run") == before


def test_a_moved_run_with_moved_data_resumes(finished):
    shutil.move("run", "déplacé (1)")
    shutil.move("book.txt", "a=b, c.txt")
    train("resume=déplacé (1)", "data.path=a=b, c.txt", "trainer.max_epochs=2")
    assert record("déplacé (1)")["step"] == 40


def test_init_from_takes_the_best_weights_and_the_vocabulary(finished):
    Path("other.txt").write_text("five four six two\n" * 80)
    result = train(*finished, "data.path=other.txt", "init_from=run", "optimizer.lr=1e-30", "run_dir=tuned")
    assert "72 not in the vocabulary were mapped to unknown" in result.err
    command("export", "run", "source.pt")
    torch.testing.assert_close(state("tuned")["shared"]["model"], torch.load("source.pt"))
    assert "size mismatch" in refused(
        "train", *finished, "init_from=run", "model.hidden_size=9", "run_dir=no"
    )
    assert not Path("no").exists()


def test_a_resume_neither_resets_a_policy_nor_takes_a_rate_that_it_overrides():
    train(
        *POINTS,
        "+policy=exponential",
        "policy.exponential.multiplier=0.5",
        "policy.exponential.initial=0.4",
        "run_dir=run",
    )
    assert "no effect" in refused("train", "resume=run", "optimizer.lr=0.01", "trainer.max_epochs=3")
    train("resume=run", "+policy=exponential", "trainer.max_epochs=3")
    assert values("run", "policy/exponential") == [0.4, 0.2, 0.1]


@pytest.mark.many_runs
def test_a_resume_moves_the_start_of_averaging_only_while_it_lies_ahead():
    train(*POINTS, "optimizer=asgd", "optimizer.start_step=100", "run_dir=run")
    train("resume=run", "optimizer.start_step=14", "trainer.max_epochs=3")
    assert state("run")["shared"]["optimizer"]["averaged"] == 18 - 14
    error = refused("train", "resume=run", "optimizer.start_step=20", "trainer.max_epochs=4")
    assert "optimizer.start_step would have no effect" in error
    train("resume=run", "trainer.max_epochs=4")


def test_changed_data_is_refused_before_the_first_checkpoint_too():
    train(*POINTS, "optimizer.lr=1e30", "run_dir=run", expect=3)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("size: 90", "size: 91"))
    drop_config_copy("run")  # as in an older run, whose edit only the data's length shows
    assert "data has changed" in refused("train", "resume=run", "optimizer.lr=0.1")


@pytest.mark.parametrize("key", ["resume", "branch", "replay"])
def test_an_unset_shell_variable_starts_no_new_run(key):
    assert f"{key}= names no folder" in refused("train", *POINTS, f"{key}=")
    assert not list(Path().iterdir())
