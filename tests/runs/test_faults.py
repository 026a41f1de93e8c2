import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from faults import die_at_rename, limit_file_size, stall_in_a_save
from helpers import (
    LANGUAGE,
    POINTS,
    ROOT,
    SIGNALLED,
    SIGNALLER,
    TRAIN,
    Process,
    assert_same_run,
    checkpoint,
    checkpoint_steps,
    command,
    drop_config_copy,
    fingerprint,
    record,
    refused,
    train,
    wait_until,
)
from steadytrain.hardware.processes import Processes
from steadytrain.runs import storage

RUN = (*POINTS, "model.dropout=0.2", "model.hidden_size=256", "checkpoint.every_steps=2", SIGNALLER)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    path = tmp_path_factory.mktemp("straight") / "run"
    train(*RUN, f"run_dir={path}")
    return path


@pytest.fixture
def paused(monkeypatch):
    """Stopped after step 9, with checkpoints of steps 6, 8 and 9."""
    monkeypatch.setenv("SIGNAL_AT", "9")
    train(*RUN, "run_dir=run", expect=SIGNALLED)
    monkeypatch.delenv("SIGNAL_AT")


def held(*overrides):
    process = Process("train", *RUN, *overrides, "run_dir=run", HOLD_AT=5)
    wait_until(lambda: any(Path().glob("holding-*")))
    return process


@pytest.mark.processes
@pytest.mark.parametrize(
    "name",
    ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP"],
)
def test_a_signal_saves_and_prints_the_resume_command(name, straight):
    # To the whole group, loader workers included, as a terminal or a scheduler sends it.
    process = held("data.num_workers=1")
    os.killpg(process.pid, getattr(signal, name))
    Path("go").touch()
    process.wait(128 + getattr(signal, name))
    assert (record("run")["status"], checkpoint_steps("run")[-1]) == ("interrupted", 5)
    command(*shlex.split(process.output.splitlines()[-1])[1:])
    assert_same_run(straight, "run")


@pytest.mark.processes
def test_a_second_ctrl_c_leaves_at_once(straight):
    process = held()
    os.kill(process.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in process.output)
    os.kill(process.pid, signal.SIGINT)
    process.wait(130)
    assert 5 not in checkpoint_steps("run")
    train("resume=run")
    assert_same_run(straight, "run")


@pytest.mark.processes
def test_a_second_process_is_refused_but_a_dead_one_does_not_block(straight):
    process = held("data.num_workers=1")
    before = fingerprint("run")
    assert "Another process" in refused("train", "resume=run")
    assert fingerprint("run") == before
    process.kill()
    train("resume=run")
    assert_same_run(straight, "run")


@pytest.mark.processes
def test_a_run_whose_config_is_moved_keeps_its_checkpoints(straight):
    process = held("+policy.ask={_target_:toys.Asker,request:alarm,step:8}")
    Path("run/config.yaml").rename("run/config.old")
    Path("go").touch()
    process.wait(0)
    assert checkpoint_steps("run") == checkpoint_steps(straight)
    for written in ("run/config.yaml", "run/incidents/step_000000008/config.yaml"):
        assert Path(written).read_text() == Path("run/config.old").read_text()


@pytest.mark.processes
@pytest.mark.parametrize("saves", ["checkpoint.every_steps=2", "checkpoint.every_steps=null"])
@pytest.mark.parametrize(
    "vanish", [partial(os.rename, dst="renamed"), shutil.rmtree], ids=["moved", "deleted"]
)
def test_a_folder_that_vanishes_ends_the_run_with_its_state_saved(vanish, saves, straight):
    process = held(saves)
    time.sleep(1)  # after which the run looks for its folder, though no save is due
    vanish("run")
    Path("go").touch()
    process.wait(1)
    assert "run was moved or deleted" in process.output
    assert "Traceback" not in process.output
    assert checkpoint_steps("run") == [5]
    command(*shlex.split(process.output.splitlines()[-1])[1:])
    assert_same_run(straight, "run")


def assert_it_gives_way_to_another_run(process, straight):
    """Moves the held process's folder to `renamed`, trains another run at its path, and lets it go on."""
    Path("run").rename("renamed")
    train(*RUN, "seed=1", "run_dir=run")
    before = fingerprint("run")
    Path("go").touch()
    process.wait(1)
    assert fingerprint("run") == before
    (rescued,) = Path().glob("run_rescued_*")
    train(f"resume={rescued}")
    assert_same_run(straight, rescued)


@pytest.mark.processes
def test_a_run_leaves_alone_another_that_has_taken_its_path(straight):
    assert_it_gives_way_to_another_run(held(), straight)
    assert checkpoint_steps("renamed") == [2, 4]


@pytest.mark.processes
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_save_in_hand_leaves_alone_a_run_that_has_taken_the_path(moment, straight):
    process = Process(
        "train", *RUN, "run_dir=run", prepare=partial(stall_in_a_save, moment), HOLD_AT=3, IN_A_SAVE=1
    )
    wait_until(lambda: any(Path().glob("holding-*")) and Path("stalled").exists())
    assert_it_gives_way_to_another_run(process, straight)


def test_a_failing_run_leaves_alone_another_that_has_taken_its_path():
    train(*RUN, "seed=1", "run_dir=other")
    before = fingerprint("other")
    said = train(*RUN, "+policy.swaps._target_=ordinary.SwapsFoldersAndFails", "run_dir=run", expect=1).err
    assert "ZeroDivisionError" in said and "resume=" not in said
    assert fingerprint(Path("run").rename("other")) == before


@pytest.mark.processes
def test_a_kill_at_each_rename_until_the_fourth_save_is_done(straight):
    for number in count(1):
        run = f"run{number}"
        Process("train", *RUN, f"run_dir={run}", prepare=partial(die_at_rename, number)).wait(-9)
        left = record(run) if Path(run, "run.json").exists() else {}
        if left.get("checkpoints"):
            assert left["step"] == left["checkpoints"][-1]["step"]
        train(*RUN, f"run_dir={run}")
        assert_same_run(straight, run)
        if left.get("step") == 8:
            break


@pytest.mark.processes
def test_fifty_kills_at_random_moments_lose_nothing():
    overrides = (*LANGUAGE, "checkpoint.every_steps=1", "trainer.max_epochs=4")
    Process("train", *overrides, "run_dir=warm").wait(0)
    started = time.monotonic()
    Process("train", *overrides, "run_dir=straight").wait(0)
    duration, draw, kills, runs = time.monotonic() - started, random.Random(0), 0, 0
    while kills < 50:
        process = Process("train", *overrides, f"run_dir=run{runs}")
        time.sleep(draw.uniform(0, 0.8 * duration))
        process.kill()
        assert process.wait() in (0, -9), process.output
        if process.wait() == 0:
            assert_same_run("straight", f"run{runs}")
            runs += 1
        else:
            kills += 1
    train(*overrides, f"run_dir=run{runs}")
    assert_same_run("straight", f"run{runs}")


def test_a_kill_while_a_checkpoint_is_being_replaced(paused, straight):
    checkpoint("run").rename("run/checkpoints/.replaced-step_000000009")
    assert "Resuming from step 9" in train("resume=run").err
    assert_same_run(straight, "run")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "shared.pt", 1000),
    "flipped": lambda folder: flip_a_bit(folder / "shared.pt"),
    "missing": lambda folder: (folder / "ranks.pt").unlink(),
    "manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(damage, paused, straight):
    DAMAGE[damage](checkpoint("run"))
    log = train("resume=run").err
    assert "step_000000009 is damaged" in log
    assert "Resuming from step 8" in log
    assert len(list(Path("run/checkpoints").glob("damaged_step_000000009*"))) == 1
    assert_same_run(straight, "run")


@pytest.mark.many_runs
def test_without_a_sound_checkpoint_it_never_starts_over(paused):
    for step in checkpoint_steps("run"):
        flip_a_bit(checkpoint("run", step) / "shared.pt")
    before = fingerprint("run")
    assert "no sound checkpoint" in refused("train", *RUN, "run_dir=run")
    assert "damaged" in refused("evaluate", "run")
    assert fingerprint("run") == before
    shutil.rmtree("run/checkpoints")
    assert "no sound checkpoint" in refused("train", *RUN, "run_dir=run")


def test_stray_files_and_modification_times_are_ignored(paused, straight):
    Path("run/checkpoints/step_000000099").touch()
    Path("run/checkpoints/step_100_copy").mkdir()
    os.utime(checkpoint("run", 6), (2e9, 2e9))
    assert "Resuming from step 9" in train("resume=run").err


@pytest.mark.processes
def test_a_failed_write_names_the_path_and_loses_nothing(paused, straight):
    process = Process("train", "resume=run", prepare=partial(limit_file_size, 200_000))
    process.wait(1)
    assert "checkpoints/step_000000010: File too large" in process.output
    assert "Traceback" not in process.output
    assert (record("run")["status"], checkpoint_steps("run")) == ("failed", [6, 8, 9])
    train("resume=run")
    assert_same_run(straight, "run")


def test_half_a_line_of_metrics_is_mended(paused, straight):
    for path in (Path("run/metrics.jsonl"), *Path("run/tensorboard").iterdir()):
        with path.open("a") as file:
            file.write('{"axis": "step", "st')
    train("resume=run")
    assert_same_run(straight, "run")


@pytest.mark.parametrize(
    "addition",
    [
        "{_target_: os.mkdir, _args_: [owned]}",
        "{_target_: steadytrain.files.io.os.mkdir, _args_: [owned]}",
        "{_target_: run.evil.Model}",
        "{_target_: torch.nn.Identity, x: {_target_: steadytrain.policies.Function, function: run.evil.f}}",
        "!!python/object/apply:pathlib.Path [run.evil.f]",
        "[{_target_: torch.hub.os.mkdir, _args_: [owned]}]",
        "{_target_: steadytrain.policies.Function, function: os.mkdir}",
        '"${oc.create:{_target_: os.mkdir, _args_: [owned]}}"',
    ],
)
def test_a_strangers_config_runs_none_of_their_code(addition, paused):
    Path("run/evil.py").write_text("import os\nos.mkdir('owned')\n")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  loss: null\n", f"  loss: {addition}\n"))
    assert "trust=true" in refused("train", "resume=run")
    drop_config_copy("run")  # or the tools would pass over the edit
    assert "--trust" in refused("evaluate", "run")
    assert not Path("owned").exists()


def test_a_metric_cannot_hide_its_function_behind_its_name(paused):
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("metrics: {}", "metrics: {m.batch: {function: os.getpid}}"))
    drop_config_copy("run")
    assert "--trust" in refused("evaluate", "run")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("owned",)


def test_a_strangers_weights_run_none_of_their_code(paused):
    storage.write_state(
        checkpoint("run"),
        {"shared": {"model": {"weight": Payload()}}, "rank": {}},
        {"step": 9, "epoch": 1, "metrics": {}, "cut_short": False},
        Processes(),
    )
    assert "more than tensors" in refused("train", "resume=run", "trust=true")
    assert "more than tensors" in refused("export", "run", "weights.pt", "--checkpoint", "last")
    assert not Path("owned").exists()


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step_000000009/manifest.json"])
def test_a_newer_format_is_refused(file, paused):
    path = Path("run", file)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 3}))
    assert "format version 3" in refused("train", "resume=run")
    assert "format version 3" in refused("evaluate", "run")


@pytest.mark.many_runs
def test_a_run_in_format_1_resumes_and_evaluates():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", "old")
    logged = record("old/run")
    assert json.loads(command("evaluate", "old/run", "--device", "cpu").out)["val/loss"] == pytest.approx(
        logged["best"]["value"], rel=1e-4
    )
    command("report", "old/run")
    assert (
        "Incident at step 5" in train("replay=old/run/incidents/step_000000005", "data.path=old/text.txt").out
    )
    train("resume=old/run", "data.path=old/text.txt", "trainer.max_steps=12")
    # What the release that wrote the fixture reached; other processors differ in the last digits.
    assert record("old/run")["metrics"]["val/loss"] == pytest.approx(
        json.loads(Path("old/continued.json").read_text())["val/loss"], rel=1e-3
    )


@pytest.mark.processes
def test_the_script_itself_trains_into_a_new_folder():
    done = subprocess.run([sys.executable, TRAIN, "experiment=smoke"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert [path.name for path in Path().iterdir()] == ["outputs"]
    (run,) = Path("outputs").iterdir()
    assert record(run)["status"] == "completed"
    assert torch.load(checkpoint(run) / "shared.pt", weights_only=True)["progress"]["step"] == 60
