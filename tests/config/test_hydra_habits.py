"""What people bring along from other Hydra projects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import steadytrain
from helpers import COMMON, POINTS, ROOT, assert_same_run, record, refused, train
from steadytrain.errors import UsageError
from swept import jobs, leaderboard, start

TABLE = ("data=table", "data.path=table.csv", "data.target=kind", "trainer.max_epochs=1", *COMMON)
NOTING = ("hydra.job.chdir=true", "+policy.notes._target_=toys.Notes")


def experiment(text, encoding="utf-8"):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/mine.yaml").write_text(text, encoding)
    return "experiment=mine", "--config-dir", "mine"


@pytest.mark.many_runs
def test_hydra_run_dir_is_the_runs_folder():
    train(*POINTS, "hydra.run.dir=logs/é (1)", "until=3")
    train(*POINTS, "hydra.run.dir=logs/é (1)")
    assert steadytrain.fit(*POINTS, "hydra.run.dir=logs/${now:%Y}").path.name.isdigit()
    assert_same_run(*Path("logs").iterdir())
    assert "another name for run_dir" in refused("train", "hydra.run.dir=one", "run_dir=other")
    train(*POINTS, "hydra.run.dir=.", "run_dir=here")
    assert sorted(os.listdir()) == ["here", "logs"]


def test_a_config_file_may_set_it_and_run_dir_then_wins():
    mine = experiment("# @package _global_\nhydra: {run: {dir: 'logs/seed${seed}'}, job: {chdir: true}}")
    refused("train", *POINTS, "optimizer.lr=-1", *mine)
    train(*POINTS, "seed=1", *mine)
    train(*POINTS, "seed=2", "run_dir=chosen", *mine)
    assert os.listdir("logs") == ["seed1"]
    assert record("logs/seed1")["status"] == record("chosen")["status"] == "completed"


@pytest.mark.processes
@pytest.mark.parametrize(
    "how",
    [
        "hydra.sweep.subdir=.",
        "launcher=joblib",
        "search=halving",
    ],
)
def test_with_chdir_each_job_of_a_sweep_trains_in_its_own_folder(how):
    Path("table.csv").write_text("a,kind\n" + "".join(f"{at % 7},{'xy'[at % 2]}\n" for at in range(30)))
    words = ("-m", *TABLE, *NOTING, how, "optimizer.lr=0.1,0.01", "data.batch_size=4")
    if "joblib" in how:
        assert start(*words).wait(300) == 0
    else:
        train(*words, "run_dir=sweep")
    assert len(leaderboard("sweep")) == 2
    assert sorted(path.parent for path in Path().rglob("notes.txt")) == jobs("sweep")
    assert sorted(os.listdir()) == ["sweep", "table.csv"]
    assert not Path("sweep/sweep").exists()


@pytest.mark.many_runs
def test_a_resume_keeps_chdir_until_it_is_turned_off():
    notes = Path("run/notes.txt")
    steadytrain.fit(*POINTS, *NOTING, "trainer.max_epochs=1", "run_dir=run")
    notes.unlink()
    train("resume=run", "trainer.max_epochs=2")
    notes.unlink()
    assert os.listdir() == ["run"]
    train("resume=run", "trainer.max_epochs=3", "hydra.job.chdir=false")
    train("resume=run", "trainer.max_epochs=4")
    assert list(Path().rglob("notes.txt")) == [Path("notes.txt")]


def test_a_sweep_says_that_it_names_its_jobs_itself():
    words = (
        "-m",
        *POINTS,
        "trainer.max_steps=1",
        "hydra.sweep.dir=sweep",
        "hydra.sweep.subdir=${hydra.job.num}",
    )
    assert "hydra.sweep.subdir has no effect" in train(*words).err
    assert len(jobs("sweep")) == 1


@pytest.mark.processes
def test_an_import_is_enough_for_hydra_compose():
    code = f"""
import sys, hydra, omegaconf, steadytrain
with hydra.initialize_config_dir({str(ROOT / "conf")!r}, version_base="1.3"):
    for model in "seq2seq", "mlp":
        config = omegaconf.OmegaConf.to_container(hydra.compose("train", [f"model={{model}}"]), resolve=True)
        print(config["optimizer"]["lr"], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0.001 False\n0.003 False\n"


@pytest.mark.parametrize(
    ("above", "encoding", "told"),
    [
        ("# My experiment\n\n", "utf-8", "line 3: Hydra ignores '# @package _global_'"),
        ("", "utf-8-sig", "byte order"),
    ],
)
def test_a_package_line_that_hydra_would_ignore_is_named(above, encoding, told):
    mine = experiment(f"{above}# @package _global_\nseed: 3\n", encoding)
    assert told in refused("train", *mine)
    with pytest.raises(UsageError, match="Make it the very start"):
        steadytrain.fit("experiment=mine", config_dir="mine")
    assert told in train(*POINTS, "trainer.max_steps=1", "--config-dir", "mine").err
    os.renames("mine/experiment/mine.yaml", "mine/experiment/vision/mine.yaml")
    assert told in refused("train", "experiment=vision/mine", "--config-dir", "mine")


def test_blank_lines_above_it_and_comments_below_are_fine():
    train(
        *POINTS,
        "trainer.max_steps=1",
        "run_dir=run",
        *experiment("\n#@package _global_\r\n# Mine\nseed: 3\n"),
    )
    assert steadytrain.load("run").config.seed == 3
