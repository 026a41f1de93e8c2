"""`fit` and `load`."""

import logging
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, random_split

import steadytrain
import toys
from helpers import (
    COMMON,
    POINTS,
    ROOT,
    assert_same_run,
    command,
    comparable,
    doc_blocks,
    file_named_in,
    fingerprint,
    plain_batches,
    record,
    refused,
    seeded,
    state,
    torchrun,
    train,
    values,
)
from methods import Surgery, Tuned
from steadytrain.errors import UsageError
from steadytrain.policies import EarlyStop
from steadytrain.tasks import Classification

SETTINGS = (*COMMON, "optimizer=sgd", "data.batch_size=16", "data.shuffle=false", "trainer.max_epochs=3")
ROWS, HELD_OUT = toys.Points(90, 0), toys.Points(41, 1)


def fit(*overrides, **objects):
    return steadytrain.fit(*SETTINGS, *overrides, **{"train": ROWS, "valid": HELD_OUT, **objects})


def test_live_objects_train_as_in_a_plain_loop():
    net = seeded(Tuned)
    run = fit(
        "trainer.clip_norm=null",
        model=net,
        train=(ROWS.points, ROWS.labels.numpy()),
        test=HELD_OUT,
        valid_sets={"own": ROWS},
    )

    model, scores = seeded(Tuned), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step, (_, x, y) in enumerate(plain_batches(), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step % 6 == 0:
            scores.append(F.cross_entropy(model(HELD_OUT.points), HELD_OUT.labels).item())

    assert (run.status, run.config.trainer.max_epochs, run.steps("val/loss")) == ("completed", 3, [6, 12, 18])
    assert run.history("val/loss") == pytest.approx(scores, rel=1e-5)
    assert run.model is net and not net.training
    assert F.cross_entropy(net(HELD_OUT.points), HELD_OUT.labels).item() == pytest.approx(
        min(scores), rel=1e-5
    )
    assert run.evaluate()["val/loss"] == run.best["value"] == run.metrics["test/loss"]
    assert run.evaluate("valid_own")["val_own/loss"] in run.history("val_own/loss")
    with pytest.raises(UsageError, match="Did you mean 'val/loss'"):
        run.history("val/los")


@pytest.mark.many_runs
def test_the_configs_objects_give_the_commands_run_and_its_averages():
    train(*POINTS, "+policy=ema", "run_dir=command")
    run = steadytrain.fit(*POINTS, "+policy=ema", "run_dir=called")
    assert_same_run("command", "called")
    assert comparable(dict(run.model.state_dict())) == comparable(state("command")["shared"]["averages"])
    assert steadytrain.load("command", 6).evaluate()["val/loss"] == values("command", "val/loss")[0]
    train("resume=called", "trainer.max_epochs=3")
    assert steadytrain.fit("resume=command", "trainer.max_epochs=3").status == "completed"
    assert_same_run("command", "called")
    with pytest.raises(UsageError, match="has no step 19"):
        steadytrain.load("command", 19)


@pytest.mark.many_runs
@pytest.mark.parametrize("same_objects", [True, False])
def test_ctrl_c_returns_and_repeating_the_call_resumes(same_objects, monkeypatch):
    def objects():
        return {
            "model": seeded(toys.Net, dropout=0.4, norm=True),
            "policies": [toys.Signaller(), toys.Counter()],
        }

    driven = (
        "+policy=[exponential,freeze]",
        "policy.exponential.target=model.drop",
        "policy.exponential.multiplier=0.5",
        "policy.freeze.match=first.*",
        "policy.freeze.until_epoch=2",
    )
    fit(*driven, "run_dir=straight", **objects())
    monkeypatch.setenv("SIGNAL_AT", "8")
    monkeypatch.setenv("SIGNAL", "SIGINT")
    first = objects()
    assert fit(*driven, "run_dir=stopped", **first).status == "interrupted"
    assert [name for name, one in first["model"].named_parameters() if not one.requires_grad] == ["frozen"]
    assert fit(*driven, "run_dir=stopped", **(first if same_objects else objects())).status == "completed"
    assert_same_run("straight", "stopped")


def test_a_second_ctrl_c_raises_and_frees_the_folder():
    class Impatient(toys.Counter):
        def step_finished(self, event):
            for _ in range(2 if event.step == 8 else 0):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit("run_dir=run", model=seeded(Tuned), policies={"a": Impatient()})
    assert (
        steadytrain.fit(
            "resume=run",
            "trainer.max_steps=7",
            model=Tuned(),
            train=ROWS,
            valid=HELD_OUT,
            policies={"a": Impatient()},
        ).status
        == "completed"
    )


@pytest.mark.many_runs
def test_an_ended_run_only_opens_and_can_be_extended():
    fit("run_dir=straight", model=seeded(Tuned), update=Surgery())
    fit("run_dir=run", "trainer.max_epochs=1", model=seeded(Tuned), update=Surgery())
    before = fingerprint("run/checkpoints")
    again = fit("run_dir=run", "trainer.max_epochs=1", model=Tuned(), update=Surgery())
    assert fingerprint("run/checkpoints") == before
    assert again.evaluate()["val/loss"] == values("run", "val/loss")[0]
    with pytest.raises(UsageError, match=r"fit\(\.\.\., update=\.\.\.\)"):
        steadytrain.fit("resume=run", "trainer.max_epochs=3", model=Tuned(), train=ROWS, valid=HELD_OUT)
    steadytrain.fit(
        "resume=run", "trainer.max_epochs=3", model=Tuned(), train=ROWS, valid=HELD_OUT, update=Surgery()
    )
    assert_same_run("straight", "run")


@pytest.mark.many_runs
def test_other_objects_are_not_taken_for_the_runs(caplog):
    tensors = torch.utils.data.TensorDataset(ROWS.points, ROWS.labels)
    rows, held_out = random_split(tensors, [60, 30], torch.Generator().manual_seed(0))
    objects = {"model": Tuned(), "train": rows, "valid": held_out}
    objects["policies"] = [EarlyStop(patience=9)]
    run, rectified = fit("run_dir=run", **objects), Tuned()
    rectified.backbone[0][1] = torch.nn.ReLU()
    other_cut = random_split(tensors, [60, 30], torch.Generator().manual_seed(1))
    for change in ({"model": rectified}, {"train": other_cut[0]}, {"policies": [EarlyStop()]}):
        with pytest.raises(UsageError, match="another config"):
            fit("run_dir=run", **objects | change)
    assert steadytrain.load("run", model=Tuned(), valid=other_cut[1]).evaluate() != run.evaluate()
    assert caplog.text.count("not the valid set that the run had") == 1


@pytest.mark.many_runs
def test_load_asks_only_for_what_it_needs():
    fit("run_dir=live", model=seeded(Tuned), task=Classification())
    assert steadytrain.load("live").history("val/loss") == values("live", "val/loss")
    with pytest.raises(UsageError, match=r"load\(\.\.\., model=\.\.\.\)"):
        _ = steadytrain.load("live").model
    run = steadytrain.load("live", "last", model=Tuned())
    assert comparable(run.model.state_dict()) == comparable(state("live")["shared"]["model"])
    with pytest.raises(UsageError, match=r"valid=\.\.\., task=\.\.\."):
        run.evaluate()
    run = steadytrain.load("live", model=Tuned(), test=HELD_OUT, task=Classification())
    assert run.evaluate("test")["test/loss"] == record("live")["best"]["value"]
    assert "live objects" in refused("evaluate", "live")
    assert "live objects" in refused("train", "resume=live")
    command("export", "live", "weights.pt")
    Tuned().load_state_dict(torch.load("weights.pt"))

    fit("run_dir=mlp", train=[ROWS.points, ROWS.labels])  # the config's model, sized by the data
    assert steadytrain.load("mlp").model(ROWS.points).shape == (90, 3)


@pytest.mark.many_runs
def test_objects_that_served_in_one_run_start_the_next_as_new():
    counter, task = toys.Counter(), Classification(label_smoothing=0.4)
    objects = {"task": task, "update": Surgery(), "policies": [counter, EarlyStop(patience=2, min_delta=9)]}
    driven = (
        "+policy=exponential",
        "policy.exponential.target=task.label_smoothing",
        "policy.exponential.multiplier=0.5",
    )
    for run in "ab":
        fit(*driven, f"run_dir={run}", model=seeded(Tuned), **objects)
        assert (counter.steps, task.label_smoothing) == (18, 0.4)
    assert_same_run("a", "b")


@pytest.mark.many_runs
def test_after_an_error_before_the_first_checkpoint_the_call_starts_over():
    class Failing(toys.Counter):
        at = 3

        def step_finished(self, event):
            assert event.step != self.at

    net, policy = seeded(Tuned), Failing()
    with pytest.raises(AssertionError):
        fit("run_dir=run", model=net, policies=[policy])
    policy.at = None
    fit("run_dir=run", model=net, policies=[policy])
    fit("run_dir=clean", model=seeded(Tuned), policies=[policy])
    assert_same_run("clean", "run")


@pytest.mark.many_runs
def test_runs_that_share_a_model_each_score_their_own_checkpoint():
    net = seeded(Tuned)
    first, second = fit(model=net), fit(model=net)
    weights = comparable(net.state_dict())
    assert first.evaluate()["val/loss"] == first.best["value"] != second.evaluate()["val/loss"]
    assert comparable(net.state_dict()) == weights


def test_the_callers_log_level_holds_while_the_runs_own_log_gets_everything(caplog):
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)
    fit("run_dir=run", "debug=quick", model=Tuned())
    assert [one.levelname for one in caplog.records] == ["WARNING"]
    assert "epoch 1 |" in Path("run/train.log").read_text()


def surroundings():
    loggers = (logging.getLogger(), logging.getLogger("steadytrain"))
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(list(logger.handlers), logger.level) for logger in loggers],
        "torch": (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_grad_enabled(),
        ),
        "denormal": (torch.tensor(1e-40) * 1).item(),
        "random": comparable([random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()]),
        "process": (dict(os.environ), list(sys.argv), list(sys.path), os.getcwd()),
        "hydra": hydra.compose("scheduler/noam"),
    }


@pytest.mark.parametrize("failing", [False, True])
def test_the_process_is_left_as_it_was(failing):
    net, settings = (
        toys.Broken() if failing else toys.Net(dropout=0.1),
        ("trainer.threads=2", "trainer.deterministic=true"),
    )
    torch.set_flush_denormal(False)
    torch.use_deterministic_algorithms(False)  # its first call sets variables of its own
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"), torch.no_grad():
        before = surroundings()
        if failing:
            with pytest.raises(KeyError, match="a mistake in the user's model"):
                fit(*settings, model=net)
        else:
            fit(*settings, model=net).evaluate()
        assert surroundings() == before


@pytest.mark.many_runs
def test_calls_from_two_threads_take_turns():
    nets = [seeded(Tuned, noisy=True) for _ in range(3)]
    fit("run_dir=0", model=nets[0])
    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda index: fit(f"run_dir={index}", model=nets[index]), (1, 2)))
    for run in runs:
        assert_same_run("0", run.path)


@pytest.mark.many_runs
def test_the_time_limit_counts_from_the_call(monkeypatch):
    monkeypatch.setattr("psutil.Process.create_time", lambda process: 0.0)
    assert fit("+policy=time_limit", "policy.time_limit.minutes=60", model=Tuned()).status == "completed"
    assert (
        fit("+policy=time_limit", "policy.time_limit.minutes=0.00001", model=Tuned()).status == "interrupted"
    )


@pytest.mark.parametrize(
    ("overrides", "objects", "told"),
    [
        (["trainer.max_epoch=3"], {}, "Did you mean 'trainer.max_epochs'"),
        (["model.hidden_size=3"], {"model": Tuned()}, "would have no effect"),
        (["policy.early_stop.patience=3"], {"policies": [EarlyStop()]}, "would have no effect"),
        (["-m"], {}, "need the command line"),
        ([Tuned()], {}, "Pass objects by keyword"),
        ([], {"model": Tuned}, "model must be an instance of Module"),
        ([], {"task": "regression"}, 'pass the override "task=regression"'),
        ([], {"policies": [EarlyStop]}, "must be an instance of Policy"),
        ([], {"valid_sets": [ROWS]}, "dict of datasets"),
        (["seed=1 debug=quick"], {}, "a string of its own"),
        (["+debug=quick"], {}, "without the"),
        (["debug=true"], {}, "debug takes a name: anomaly, overfit, quick"),
        (["debug=null"], {}, "debug takes a name: anomaly, overfit, quick. To go without"),
        ([], {"train": DataLoader(ROWS)}, "Pass its dataset"),
        ([], {"train": (ROWS.points, HELD_OUT.labels)}, "one row for each sample"),
        ([], {"policies": [EarlyStop(), EarlyStop()]}, "as a dict"),
        ([], {"config_dir": "nowhere"}, "does not exist"),
    ],
)
def test_a_mistake_raises_and_leaves_no_folder(overrides, objects, told):
    with pytest.raises(UsageError, match=told):
        fit("run_dir=run", *overrides, **objects)
    assert not Path("run").exists()


@pytest.mark.processes
def test_importing_the_package_does_not_import_torch():
    check = "import sys, steadytrain; assert not {'torch', 'hydra', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def write_the_guides_files():
    """Returns each file's text."""
    files = {
        str(file_named_in(text)): text
        for language, text in doc_blocks("guide.md")
        if language in ("python", "yaml")
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return files


@pytest.mark.learning
def test_the_guides_gan_is_short_and_learns_the_circle(monkeypatch):
    files = write_the_guides_files()
    gan = files["src/gan.py"], files["conf/experiment/gan.yaml"]
    assert sum(text.count("\n") - 1 for text in gan) < 40  # without the lines that name the files
    monkeypatch.syspath_prepend("src")
    points = steadytrain.fit("experiment=gan", "policy.memory=null", config_dir="conf").model.generator(
        torch.randn(2000, 8)
    )
    assert (points.norm(dim=1) - 1).abs().mean() < 0.25
    assert points.std(0).min() > 0.55  # all of the circle has 0.71


@pytest.mark.processes
def test_the_guides_notebook_runs_and_logs_once():
    write_the_guides_files()
    done = subprocess.run([sys.executable, "notebook.py"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("completed [")
    assert done.stderr.count("epoch 9 |") == 1
    assert record("outputs/notebook")["best"]["value"] < 0.1


@pytest.mark.processes
def test_a_script_under_torchrun():
    Path("script.py").write_text(
        "import steadytrain, toys, methods, helpers\n"
        f"run = steadytrain.fit(*{SETTINGS}, 'run_dir=two', model=helpers.seeded(methods.Tuned), "
        "train=toys.Points(90, 0), valid=toys.Points(41, 1))\n"
        "print(run.status)\n"
    )
    assert torchrun(script="script.py").out.count("completed") == 2
    assert values("two", "val/loss") == pytest.approx(fit(model=seeded(Tuned)).history("val/loss"), rel=1e-4)
