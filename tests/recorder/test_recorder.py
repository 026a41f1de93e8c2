import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from faults import die_at_rename
from helpers import (
    LANGUAGE,
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    checkpoint_steps,
    command,
    comparable,
    drop_checksums,
    fingerprint,
    lines,
    record,
    state,
    tensorboard,
    train,
    values,
)

# 50 steps an epoch, in order, so that sample 600 comes at steps 38 and 88.
CLEAN = (
    *POINTS,
    "data.train.size=800",
    "data.valid.size=300",
    "data.shuffle=false",
    "optimizer.lr=0.2",
    "model.dropout=0.1",
    "policy.spike.every=10",
)
POISONED = (*CLEAN, "+data.train.poison=600")


def incidents(run):
    return {
        int(path.name[5:]): json.loads((path / "incident.json").read_text())
        for path in sorted(Path(run).glob("incidents/step_*"))
    }


@pytest.mark.many_runs
@pytest.mark.parametrize("poison", ["1e4", "nan"])
def test_a_poisoned_sample_is_named_replayed_and_rolled_back(poison):
    train(*CLEAN, "run_dir=clean")
    train(*POISONED, f"+data.train.poison_by={poison}", "policy.spike.action=rollback", "run_dir=run")
    assert incidents("clean") == {}
    assert list(incidents("run")) == [38, 88]
    incident = incidents("run")[38]
    assert (incident["action"], incident["samples"], incident["highest_losses"][0]["sample"]) == (
        "rollback",
        list(range(592, 608)),
        600,
    )
    assert values("run", "val/loss")[-1] == pytest.approx(values("clean", "val/loss")[-1], rel=0.05)
    assert [line["step"] for line in lines("run", "step")] == list(range(1, 101))
    assert [step for step, _ in tensorboard("run/tensorboard")["train/skipped_step"]] == [
        *range(35, 39),
        *range(85, 89),
    ]
    assert max(values("run", "train/loss_step")) < 2

    before = fingerprint("run")
    for step in (38, 88):
        diagnosis = train(f"replay=run/incidents/step_{step:09d}").out
        assert "bit-identical" in diagnosis
        assert "highest loss:\n  sample 600" in diagnosis
        assert "hidden.0 (Linear)" in diagnosis
    assert fingerprint("run") == before


def test_a_replay_that_differs_says_so():
    train(*POISONED, "trainer.max_steps=40", "run_dir=run")
    drop_checksums("run")
    config = Path("run/incidents/step_000000038/config.yaml")
    config.write_text(config.read_text().replace("lr: 0.2", "lr: 0.21"))
    assert "DIFFERENT" in train(f"replay={config.parent}").out


def test_an_incident_holds_twenty_states_and_its_evidence():
    train(
        *POISONED,
        "policy.spike.every=1",
        "policy.spike.max_incidents=1",
        "checkpoint.keep_last=1",
        "run_dir=run",
    )
    folder = Path("run/incidents/step_000000038")
    assert list(incidents("run")) == [38]
    assert sorted(int(path.name[5:]) for path in (folder / "states").iterdir()) == list(range(28, 48))
    history = [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
    assert [(line["loss"], line["lr"], line["grad_norm"]) for line in history] == [
        (line["train/loss_step"], line["train/lr"], line["train/grad_norm"])
        for line in lines("run", "step")[:47]
    ]
    assert (folder / "loss.png").exists()


@pytest.mark.many_runs
def test_a_state_over_the_size_cap_is_never_copied_and_the_replay_starts_earlier(monkeypatch):
    monkeypatch.delattr("steadytrain.recorder.ring.host_copy")
    saving = ("checkpoint.every_steps=20", "trainer.max_epochs=1", "checkpoint.keep_last=3")
    said = train(*POISONED, *saving, "policy.spike.max_megabytes=0.001", "run_dir=run").err
    assert said.count("over policy.spike.max_megabytes=0.001. The recorder keeps none") == 1
    assert not Path("run/incidents/step_000000038/states").exists()
    for start in 20, 0:
        diagnosis = train("replay=run/incidents/step_000000038").out
        assert f"Replayed from step {start}:" in diagnosis
        assert "bit-identical" in diagnosis
        shutil.rmtree("run/checkpoints/step_000000020", ignore_errors=True)


@pytest.mark.many_runs
def test_a_rollback_keeps_what_it_needs_whatever_the_size_cap():
    run = (*POISONED, "policy.spike.action=rollback", "trainer.max_epochs=1")
    train(*run, "run_dir=roomy")
    assert "cannot do without" in train(*run, "policy.spike.max_megabytes=0.001", "run_dir=tight").err
    assert values("tight", "train/loss_step") == values("roomy", "train/loss_step")
    assert values("tight", "train/skipped_step")


def test_skip_leaves_weights_and_running_statistics_alone():
    base = [one for one in POISONED if not one.startswith("model.")]
    train(
        *base,
        "model=custom",
        "model._target_=toys.Net",
        "+model.norm=true",
        "+data.train.poison_by=nan",
        "policy.spike.action=skip",
        "trainer.max_steps=38",
        "checkpoint.every_steps=37",
        "run_dir=run",
    )
    assert comparable(state("run", 38)["shared"]["model"]) == comparable(state("run", 37)["shared"]["model"])
    assert lines("run", "epoch")[0]["train/loss"] < 2
    assert "Non-finite data in sample 600" in train("replay=run/incidents/step_000000038").out


def test_stop_validates_and_saves():
    train(*POISONED, "policy.spike.action=stop", "run_dir=run")
    assert (record("run")["status"], checkpoint_steps("run")) == ("stopped", [38])
    assert record("run")["metrics"]["val/loss"] < 1.1


def test_too_many_rollbacks_end_as_diverged():
    train(
        *POISONED,
        "policy.spike.action=rollback",
        "policy.spike.max_rollbacks=1",
        "policy.spike.lr_factor=0.5",
        "run_dir=run",
        expect=3,
    )
    assert "after 1 rollbacks" in record("run")["reason"]
    assert values("run", "train/lr")[33:35] == [0.2, 0.1]


def test_the_abandoned_stretch_leaves_the_best_record():
    # Epochs of 4 steps: the rollback at step 38 abandons the validation at step 36.
    train(
        *POISONED,
        "policy.spike.action=rollback",
        "policy.spike.lookback=5",
        "trainer.steps_per_epoch=4",
        "trainer.max_epochs=9",
        "run_dir=short",
    )
    train(
        *POISONED,
        "policy.spike.action=rollback",
        "policy.spike.lookback=5",
        "trainer.steps_per_epoch=4",
        "trainer.max_epochs=10",
        "trainer.max_steps=38",
        "run_dir=run",
    )
    assert record("short")["best"]["step"] == 36
    assert [line["epoch"] for line in lines("run", "epoch")] == list(range(10))
    assert record("run")["best"] == {
        "metric": "val/loss",
        "value": values("short", "val/loss")[7],
        "step": 32,
    }
    assert json.loads(command("evaluate", "run").out)["val/loss"] == record("run")["best"]["value"]


@pytest.mark.parametrize("hook", ["gradients_ready", "step_finished"])
def test_a_users_policy_can_raise_the_alarm(hook):
    train(*POINTS, f"+policy.mine={{_target_:toys.Asker,request:alarm,step:8,hook:{hook}}}", "run_dir=run")
    assert incidents("run")[8]["reason"] == "mine"
    assert "bit-identical" in train("replay=run/incidents/step_000000008").out


@pytest.mark.many_runs
@pytest.mark.parametrize("optimizer", ["ntasgd", "adamw"])
def test_a_language_model_with_a_hundredfold_rate_gives_an_incident(optimizer):
    rate = {"ntasgd": 2000, "adamw": 0.3}[optimizer]
    sized = (
        "model.embedding_size=64",
        "model.hidden_size=64",
        "data.paragraphs=400",
        "data.window=35",
        "trainer.steps_per_epoch=30",
    )
    train(
        *LANGUAGE,
        *sized,
        f"optimizer={optimizer}",
        "+policy=switch",
        f"policy.switch.epoch_to_value={{2:{rate}}}",
        "run_dir=run",
        expect=None,
    )
    step = min(incidents("run"))
    assert 60 < step < 75
    assert "\t'" in Path(f"run/incidents/step_{step:09d}/batch.txt").read_text()
    assert "bit-identical" in train(f"replay=run/incidents/step_{step:09d}").out


ROLLING = (
    *POISONED,
    "policy.spike.action=rollback",
    "policy.spike.lr_factor=0.9",
    "checkpoint.every_steps=3",
    SIGNALLER,
)


@pytest.mark.processes
@pytest.mark.parametrize("step", [34, 37, 40])
def test_a_kill_around_a_rollback_changes_nothing(step):
    train(*ROLLING, "trainer.max_epochs=1", "run_dir=straight")
    Process(
        "train", *ROLLING, "trainer.max_epochs=1", "run_dir=killed", SIGNAL_AT=step, SIGNAL="SIGKILL"
    ).wait(-9)
    train("resume=killed")
    assert_same_run("straight", "killed")


@pytest.mark.processes
def test_kills_at_each_file_operation_of_a_rollback():
    train(*ROLLING, "trainer.max_steps=42", "run_dir=straight")
    for count in range(1, 25):
        run = f"run_dir=killed{count}"
        Process(
            "train",
            *ROLLING,
            "trainer.max_steps=42",
            run,
            prepare=partial(die_at_rename, count, after="incidents"),
        ).wait()
        train(*ROLLING, "trainer.max_steps=42", run)
        assert_same_run("straight", f"killed{count}")
