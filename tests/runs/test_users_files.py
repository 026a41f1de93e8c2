"""A run, a sweep or a tool never changes a file that it did not write."""

import os
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from faults import die_at_rename
from helpers import (
    COMMON,
    POINTS,
    TRAIN,
    Process,
    checkpoint_steps,
    command,
    record,
    refused,
    train,
    write_table,
)
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import SWEEP_NAMES
from toys import draw_bars

# Everything that a run can write: data, frozen weights, an incident with a rollback, plots, arrays and traces.
BUSY = (
    "model.hidden_size=160",
    "+policy=[freeze,arrays]",
    "policy.freeze.match=hidden.*",
    "+policy.alarm._target_=on_device.AlarmAtStep5",
    "policy.spike.action=rollback",
    "policy.spike.every=2",
    "policy.spike.lookback=1",
    "checkpoint.every_steps=2",
    "data.batch_size=16",
)
USUAL_NAMES = (
    "notes.txt",
    "model.py",
    "best.pt",
    "valid.parquet",
    "report.html",
    "leaderboard.csv",
    "config.yaml.bak",
)


def plant(path, planted):
    if not os.path.lexists(path) and not any(folder.is_file() for folder in path.parents):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(planted.setdefault(path, f"mine, number {len(planted)}"))


def every_command(table, folder):
    """Each may be refused, but none may fail."""
    busy = (*table, *BUSY)
    return [
        ("train", *busy, "until=4", f"run_dir={folder}"),
        ("train", f"resume={folder}", "trainer.max_epochs=3"),
        ("train", "branch=parent@3", f"run_dir={folder}"),
        ("train", "-m", *table, "seed=0,1", f"run_dir={folder}"),
        ("evaluate", folder, "--save-arrays"),
        ("watch", folder, "--all", "--wait", 0),
        ("report", folder),
        ("predict", folder, "rows.csv", "--output", f"{folder}/predictions.csv"),
        ("export", folder, f"{folder}/weights.pt"),
    ]


def assert_unchanged(planted, words):
    assert {path: path.is_file() and path.read_text() for path in planted} == planted, words


@pytest.fixture(scope="module")
def written_names(tmp_path_factory):
    """Every path that a run and a sweep really write, and not merely those that the product lists."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("names"))
        table = [one for one in write_table("rows.csv") if one != "policy.memory=null"]
        train(*table, *BUSY, "policy.profiler.trace_from=1", "policy.profiler.trace_steps=1", "run_dir=run")
        train("resume=run", "trainer.max_epochs=3")
        command("watch", "run")
        train("-m", *table, "seed=0", "run_dir=sweep")
        names = {path.relative_to("run") for path in Path("run").rglob("*") if path.is_file()}
        assert {name.parts[0] for name in names} >= {
            "frozen",
            "incidents",
            "plots",
            "traces",
            "configs",
            "watch",
        }
        assert {name.parts[0] for name in names} <= set(RunFolder.NAMES)
        of_sweep = {path.relative_to("sweep") for path in Path("sweep").iterdir() if path.is_file()}
        assert set(map(str, of_sweep)) <= set(SWEEP_NAMES)
        return sorted(name for name in names if name.parts[0] != "code" or len(name.parts) < 4), sorted(
            of_sweep
        )


@pytest.mark.many_runs
@pytest.mark.parametrize("seed", range(8))
def test_files_that_were_there_first(seed, written_names):
    draw, table, planted = random.Random(seed), write_table("rows.csv"), {}
    train(*table, "run_dir=parent")
    of_run, of_sweep = written_names
    for attempt in range(4):
        folder = Path(f"folder{attempt}")
        kind = draw.choice(sorted({name.parts[0] for name in of_run}))
        choices = [[name for name in of_run if name.parts[0] == kind], of_sweep, USUAL_NAMES]
        for names in draw.sample(choices, draw.randint(1, 2)):
            plant(folder / draw.choice(names), planted)
        commands = every_command(table, folder)
        for words in [*draw.sample(commands[:4], 4), *commands[4:]]:
            assert command(*words, expect=None).code in (0, 2), words
            assert_unchanged(planted, words)


@pytest.mark.many_runs
@pytest.mark.parametrize("seed", range(3))
def test_files_that_are_put_into_a_run(seed):
    draw, table, planted = random.Random(seed), write_table("rows.csv"), {}
    train(*table, "run_dir=parent")
    for words in every_command(table, "run") * 2:
        is_refused = words[1] in ("branch=parent@3", "-m") or ("until=4" in words and planted)
        code = command(*words, expect=None).code
        assert code == (2 if is_refused else 0) or (words[0], code) == ("report", 2), words
        assert_unchanged(planted, words)
        folders = [
            path for path in Path("run").rglob("*") if path.is_dir() and "steadytrain" not in path.parts[3:]
        ]
        for folder in (Path("run"), Path("run/code/1"), *draw.sample(folders, len(folders) // 2)):
            plant(folder / draw.choice(USUAL_NAMES), planted)
    command("verify", "run")


@pytest.mark.many_runs
def test_a_pruned_checkpoint_leaves_a_file_of_the_users_and_is_no_checkpoint_any_more():
    train(*POINTS, "checkpoint.keep_last=1", "checkpoint.keep_best=0", "until=6", "run_dir=run")
    notes = Path("run/checkpoints/step_000000006/notes.txt")
    notes.write_text("mine")
    train("resume=run")
    assert list(notes.parent.iterdir()) == [notes]
    assert "damaged" not in command("evaluate", "run").err + command("verify", "run").out


def test_a_folder_with_a_schedulers_log_is_usable_and_one_with_data_is_not():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/slurm-7.out").write_text("mine")
    Path("run/train.log").touch()  # as `| tee` makes it
    train(*POINTS, "until=1", "run_dir=run")
    assert Path("run/slurm-7.out").read_text() == "mine"
    assert "among the files of the run" in refused("train", *POINTS, "run_dir=run/checkpoints/mine")
    assert "already holds data" in refused("train", *write_table("data/rows.csv"), "run_dir=.")
    assert sorted(os.listdir()) == ["data", "run"]


def test_a_folder_whose_visible_files_were_deleted_is_usable():
    train(*write_table("rows.csv"), "run_dir=run")
    for path in Path("run").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    train(*POINTS, "run_dir=run")
    command("verify", "run")


@pytest.mark.processes
@pytest.mark.parametrize("count", range(1, 9))
def test_a_start_that_was_killed_has_made_the_folder_its_own(count):
    table = write_table("rows.csv")
    Process("train", *table, "run_dir=run", prepare=partial(die_at_rename, count)).wait(-9)
    train(*table, "run_dir=run")
    assert (record("run")["status"], checkpoint_steps("run")[-1]) == ("completed", 6)
    command("evaluate", "run")


@pytest.mark.many_runs
def test_a_run_may_not_lie_in_its_own_data(monkeypatch):
    draw_bars("bars", 4)
    images = ("data=image_folder", *COMMON)
    for folder in "bars/run", "bars", "bars/a/b":
        assert "within its own data" in refused("train", *images, "data.path=bars", f"run_dir={folder}")
    Path("bars/lying").rename("store")
    Path("bars/lying").symlink_to("../store")
    assert "within its own data" in refused("train", *images, "data.path=bars", "run_dir=store/run")
    own = (*POINTS, "data.train._target_=ordinary.OnDisk", "+data.train.root=bars", "run_dir=bars/run")
    assert "data.train.root" in refused("train", *own)
    assert not Path("bars/run").exists()
    table = (*write_table("tables/rows.csv"), "data.path=tables", "until=1")
    assert "within its own data" in refused("train", *table, "run_dir=tables")
    assert "within its own data" in refused("train", "-m", *table, "seed=0,1", "run_dir=tables")
    assert os.listdir("tables") == ["rows.csv"]
    train(*table, "run_dir=tables/run")  # a table's folder is read without its subfolders
    monkeypatch.chdir("bars")
    assert "within its own data" in refused("train", *images, "data.path=.")


@pytest.mark.processes
def test_the_commands_output_may_be_sent_to_the_log():
    Path("run").mkdir()
    with open("run/train.log", "w") as log:
        subprocess.run([sys.executable, TRAIN, *POINTS, "run_dir=run"], stdout=log, stderr=log, check=True)
    starts = [line.split()[0] for line in Path("run/train.log").read_text().splitlines()]
    assert starts == ["Run", "MLP", "epoch", "epoch", "The"]
