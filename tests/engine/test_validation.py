"""Validation by step, on fewer batches, and on further sets."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import toys
from helpers import (
    COMMON,
    DATES,
    SIGNALLED,
    SIGNALLER,
    assert_same_run,
    checkpoint_steps,
    command,
    comparable,
    drop_checksums,
    lines,
    plain_batches,
    record,
    refused,
    seeded,
    state,
    tensorboard,
    train,
    values,
)
from methods import PLAIN, Tuned

HARD = "+data.valid_sets.hard={_target_:toys.Points,size:30,seed:2,poison:0,poison_by:9}"
EVERY_4 = (*PLAIN, HARD, "trainer.validate_every=4")
# It never counts as an improvement, after the first.
STALLED = "metric=val_hard/loss_step"


def test_the_scores_are_a_plain_loops():
    train(*EVERY_4, "trainer.validation_batches=1", "trainer.clip_norm=null", "run_dir=run")

    model, sets = (
        seeded(Tuned),
        {"val": toys.Points(41, 1), "val_hard": toys.Points(30, 2, poison=0, poison_by=9)},
    )
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.3), {}
    for step, (epoch, x, y) in enumerate(plain_batches(), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for name, data in sets.items():
            losses = F.cross_entropy(model(data.points), data.labels, reduction="none")
            if step % 4 == 0:
                expected.setdefault(f"{name}/loss_step", []).append(
                    (step, pytest.approx(losses[:16].mean().item(), rel=1e-5))
                )
            if step % 6 == 0:
                expected.setdefault(f"{name}/loss", []).append(
                    (epoch, pytest.approx(losses.mean().item(), rel=1e-5))
                )
    shown = tensorboard("run/tensorboard")
    assert {tag: shown[tag] for tag in expected} == expected
    assert len(values("run", "val_hard/accuracy_step")) == 4
    scores = json.loads(command("evaluate", "run", "--split", "valid_hard", "--checkpoint", "last").out)
    assert scores["val_hard/loss"] == values("run", "val_hard/loss")[-1]


def test_without_validate_every_the_limit_is_the_epochs():
    train(*PLAIN, "trainer.validation_batches=2", "run_dir=limited")
    train(*PLAIN, "trainer.validate_every=6", "trainer.validation_batches=2", "run_dir=both")
    assert values("limited", "val/loss") == values("both", "val/loss_step") != values("both", "val/loss")


def test_none_of_it_changes_the_training():
    base = (*PLAIN, "+model.noisy=true", "+data.train.jitter=0.1", "+data.valid.jitter=0.1", "+policy=ema")
    train(*base, "run_dir=plain")
    train(*base, HARD, "trainer.validate_every=1", "trainer.validation_batches=1", "run_dir=watched")
    for tag in ("train/loss_step", "val/loss"):
        assert values("watched", tag) == values("plain", tag)
    assert comparable(state("watched")["shared"]["model"]) == comparable(state("plain")["shared"]["model"])


@pytest.mark.parametrize("metric", ["val_hard/loss_step", "val_hard/loss"])
def test_any_of_them_picks_the_checkpoint_that_is_kept_and_tested(metric):
    test = HARD.replace("valid_sets.hard", "test")
    train(
        *EVERY_4,
        test,
        f"checkpoint.metric={metric}",
        "checkpoint.mode=max",
        "checkpoint.keep_last=1",
        "run_dir=run",
    )
    value, step = max((line[metric], line["step"]) for line in lines("run") if metric in line)
    assert record("run")["best"] == {"metric": metric, "value": value, "step": step}
    assert checkpoint_steps("run") == [step, 18]
    assert record("run")["metrics"]["test/loss"] == values("run", "best/value")[-1] == value


def test_early_stop_counts_the_validations_of_its_metric():
    train(
        *EVERY_4,
        "+policy=early_stop",
        f"policy.early_stop.{STALLED}",
        "policy.early_stop.min_delta=9",
        "policy.early_stop.patience=3",
        "run_dir=run",
    )
    assert (record("run")["status"], record("run")["step"]) == ("stopped", 16)


@pytest.mark.parametrize(
    "plateau",
    [
        ("scheduler=plateau", f"scheduler.{STALLED}", "scheduler.rtol=9", "scheduler.factor=0.5"),
        (
            "+policy=plateau",
            f"policy.plateau.{STALLED}",
            "policy.plateau.rtol=9",
            "policy.plateau.atol=9",
            "policy.plateau.patience=1",
        ),
        (
            "scheduler=torch",
            "scheduler.interval=metric",
            f"+scheduler.{STALLED}",
            "+scheduler.build={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,threshold:9,threshold_mode:abs,patience:1,factor:0.5}",
        ),
    ],
    ids=["scheduler", "policy", "torch"],
)
def test_a_plateau_cuts_the_rate_at_the_next_step(plateau):
    train(*EVERY_4, *plateau, "trainer.validate_every=3", "run_dir=run")
    assert values("run", "train/lr") == [0.3] * 9 + [0.15] * 6 + [0.075] * 3


RANKED = (
    *EVERY_4,
    SIGNALLER,
    "checkpoint.metric=val_hard/loss_step",
    "checkpoint.mode=max",
    "+policy=plateau",
    f"policy.plateau.{STALLED}",
    "policy.plateau.patience=0",
    "policy.plateau.mode=max",
)


@pytest.mark.many_runs
def test_a_stop_before_or_during_a_validation_changes_nothing(monkeypatch):
    train(*RANKED, "run_dir=straight")
    monkeypatch.setenv("SIGNAL_AT", "4,5,12")
    for _ in range(3):
        train(*RANKED, "run_dir=stopped", expect=SIGNALLED)
    monkeypatch.setenv("SIGNAL_AT_SAMPLE", "2:20")  # in the second set's second batch
    train(*RANKED, "run_dir=stopped", expect=SIGNALLED)
    assert record("stopped")["step"] == 12
    monkeypatch.delenv("SIGNAL_AT_SAMPLE")
    train(*RANKED, "run_dir=stopped")
    assert_same_run("straight", "stopped")
    assert checkpoint_steps("stopped") == checkpoint_steps("straight")


def test_a_validation_that_was_logged_but_not_saved_is_logged_once(monkeypatch):
    monkeypatch.setenv("SIGNAL_AT", "8")
    train(*RANKED, "run_dir=run", expect=SIGNALLED)
    drop_checksums("run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"axis": "step", "step": 8, "epoch": 1, "val/loss_step": 9.0}\n')
    train(*RANKED, "run_dir=run")
    assert [line["step"] for line in lines("run") if "val/loss_step" in line] == [4, 8, 12, 16]


@pytest.mark.many_runs
def test_a_run_extended_from_its_best_step_keeps_that_checkpoint():
    train(*RANKED, "run_dir=straight")
    assert record("straight")["best"]["step"] == 4
    train(*RANKED, "trainer.max_steps=4", "run_dir=extended")
    train("resume=extended", "trainer.max_steps=null")
    assert_same_run("straight", "extended")
    assert json.loads(command("evaluate", "extended").out)["step"] == 4


@pytest.mark.many_runs
@pytest.mark.parametrize("level", ["word", "bpe"])
def test_a_further_text_is_scored_as_it_would_be_as_the_validation_set(level, monkeypatch):
    Path("corpus").mkdir()
    for name, text in {"train": "the cat sat on a mat\n" * 60, "valid": "a cat sat\n" * 9}.items():
        Path("corpus", f"{name}.txt").write_text(text)
    base = (
        *COMMON,
        "data=text",
        f"data.level={level}",
        "data.batch_size=2",
        "model=lstm",
        "trainer.max_steps=2",
    )
    train(*base, "data.path=corpus", "+data.valid_sets.same=corpus/valid.txt", "run_dir=both")
    assert values("both", "val_same/ppl") == values("both", "val/ppl")
    train(*base, "data.path=corpus/train.txt", "run_dir=alone")
    train(*base, "data.path=corpus/train.txt", "+data.valid_sets.other=corpus/valid.txt", "run_dir=carved")
    assert values("alone", "val/loss") == values("carved", "val/loss") != values("carved", "val_other/loss")
    monkeypatch.chdir("corpus")
    Path("valid.txt").write_text("the mat sat\n" * 9)
    assert "has changed since this run began: valid_other" in refused(
        "train", "resume=../carved", "trainer.max_steps=3"
    )


def test_a_further_set_of_sentence_pairs_is_decoded_against_its_own_references():
    Path("a.src").write_text("3 May 1999\n4 June 2001\n")
    Path("a.tgt").write_text("1999-05-03\n2001-06-04\n")
    train(
        *DATES,
        "trainer.max_epochs=1",
        "trainer.steps_per_epoch=30",
        "task.scores=[chrf]",
        "+data.valid_sets.mine=[a.src,a.tgt]",
        "run_dir=run",
    )
    scores = json.loads(command("evaluate", "run", "--split", "valid_mine").out)
    assert scores["val_mine/chrf"] == values("run", "val_mine/chrf")[0] != values("run", "val/chrf")[0]
    assert "a source file and a target file" in refused("train", *DATES, "+data.valid_sets.mine=a.src")


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        (("checkpoint.metric=val/loss_step",), "only with trainer.validate_every"),
        (
            ("trainer.validate_every=2", "trainer.validate=false"),
            "trainer.validate_every needs validation data",
        ),
        ((HARD, "checkpoint.metric=val_herd/loss"), "Did you mean 'val_hard/loss'"),
        ((HARD, "data.valid=null"), "give data.valid first"),
        (("+data.valid_sets.hard=hard.csv",), "data.valid_sets.hard must be a Dataset"),
    ],
)
def test_a_mistake_is_refused(overrides, told):
    assert told in refused("train", *PLAIN, *overrides)


@pytest.mark.many_runs
def test_a_resume_cannot_rescore_but_can_begin_to_validate_by_step():
    train(*PLAIN, "trainer.max_epochs=1", "run_dir=run")
    longer = ("resume=run", "trainer.max_epochs=2", "trainer.validation_batches=1")
    assert "cannot change trainer.validation_batches" in refused("train", *longer)
    assert "never comes" in train(*longer, "trainer.validate_every=99").err
    assert "cannot change trainer.validate_every" in refused(
        "train", "resume=run", "trainer.validate_every=null"
    )
