"""Where `predict`, `export` and `report` may write, and how they do."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from faults import limit_file_size
from helpers import COMMON, POINTS, Process, command, fingerprint, refused, train, write_table
from toys import draw_bars

PREDICT = ("predict", "run", "new.csv", "--output")


@pytest.fixture
def run():
    table = write_table("rows.csv")
    write_table("new.csv", 5)
    train(*table, "trainer.max_epochs=1", "run_dir=first")
    command("export", "first", "start.pt")
    shutil.copy("rows.csv", "test.csv")
    train(*table, "trainer.max_epochs=1", "data.files.test=test.csv", "init_from=start.pt", "run_dir=run")


def test_inputs_sources_and_the_files_of_runs_are_refused(run):
    Path("link.csv").symlink_to("rows.csv")
    Path("elsewhere").symlink_to("run/data")
    before = fingerprint(".")
    own = (
        "run/config.yaml",
        "run/metrics.jsonl",
        "first/run.json",
        "elsewhere/table.json",
        "run/data/more.csv",
    )
    for path in "new.csv", "rows.csv", "test.csv", "link.csv", "start.pt", "run/../rows.csv", *own:
        assert "Nothing was written" in refused(*PREDICT, path)
    for path in "start.pt", "run/frozen/w.pt", *Path("first").glob("checkpoints/*/shared.pt"):
        assert "Nothing was written" in refused("export", "run", path)
    assert "Nothing was written" in refused("export", "run", "run/data/pretrained", "--format", "hf")
    assert "Nothing was written" in refused("report", "run", "--output", "run/code/page.html")
    assert fingerprint(".") == before


@pytest.mark.many_runs
def test_earlier_output_is_replaced_and_keeps_its_permissions(run):
    for *words, path in (
        (*PREDICT, "run/out.csv"),
        ("export", "run", "w.pt"),
        ("report", "run", "--output", "p.html"),
    ):
        command(*words, path)
        os.chmod(path, 0o600)
        command(*words, path)
        assert os.stat(path).st_mode & 0o777 == 0o600
    command("report", "run")
    command("report", "run")
    Path("run/report.html").write_text("<html>mine</html>")
    assert "not a report of ours" in refused("report", "run")


def test_a_relative_source_is_known_from_another_folder(monkeypatch):
    Path("points").mkdir()
    for name in "70.txt", "features.pt":
        Path("points", name).write_text("whole")
    own_data = ("data.train._target_=ordinary.OnDisk", "+data.train.root=points")
    train(*POINTS, *own_data, "trainer.max_epochs=1", "run_dir=run")
    monkeypatch.chdir("run")
    assert "Nothing was written" in refused("export", ".", "../points/features.pt")
    assert Path("../points/features.pt").read_text() == "whole"


def test_the_sources_are_known_in_a_project_that_has_moved():
    Path("project").mkdir()
    train(*write_table("project/rows.csv"), "trainer.max_epochs=1", "run_dir=project/outputs/run")
    write_table("new.csv", 5)
    Path("project").rename("moved")
    before = fingerprint(".")
    assert "Nothing was written" in refused(
        "predict", "moved/outputs/run", "new.csv", "--output", "moved/rows.csv"
    )
    assert fingerprint(".") == before
    for _ in range(2):
        command("predict", "moved/outputs/run", "new.csv", "--output", "moved/answers.csv")


def test_in_a_folder_of_data_only_its_own_output_is_replaced():
    draw_bars("bars", 4)
    train("data=image_folder", "data.path=bars", *COMMON, "trainer.max_epochs=1", "run_dir=run")
    first, second, *_ = sorted(Path("bars").rglob("*.png"))
    shutil.copytree("bars", "new")
    second.rename("original.png")
    second.symlink_to(Path("original.png").absolute())
    for path in first, second, "original.png", "new" / first.relative_to("bars"):
        assert "Nothing was written" in refused("predict", "run", "new", "--output", path)
    for _ in range(2):
        command("predict", "run", "bars", "--output", "bars/predictions.csv")


@pytest.mark.many_runs
def test_predictions_do_not_become_data():
    train(*write_table("tables/rows.csv"), "data.path=tables", "trainer.max_epochs=1", "run_dir=run")
    write_table("new.csv", 5)
    assert "would be taken for data" in refused(*PREDICT, "tables/predictions.csv")
    Path("tables/rows.csv").rename("tables/train.csv")
    assert "would be taken for data" in refused(*PREDICT, "tables/test_predictions.csv")
    command(*PREDICT, "tables/predictions.csv")
    train("resume=run", "trainer.max_epochs=2")


@pytest.mark.processes
def test_links_and_pipes_are_written_through(run):
    expected = command(*PREDICT[:-1]).out.splitlines()
    Path("real").mkdir()
    Path("link.csv").symlink_to("real/out.csv")
    command(*PREDICT, "link.csv")
    assert Path("link.csv").is_symlink() and Path("real/out.csv").read_text().splitlines() == expected

    os.mkfifo("pipe.pt")
    with ThreadPoolExecutor(1) as reader:
        read = reader.submit(Path("pipe.pt").read_bytes)
        command("export", "run", "pipe.pt")
    Path("read.pt").write_bytes(read.result())
    assert Path("pipe.pt").is_fifo() and torch.load("read.pt").keys() == torch.load("start.pt").keys()

    Path("log.txt").write_text("earlier\n")
    with open("log.txt", "a") as log:
        subprocess.run([sys.executable, "-m", "steadytrain", *PREDICT, "/dev/stdout"], stdout=log, check=True)
    assert Path("log.txt").read_text().splitlines() == ["earlier", *expected]


@pytest.mark.processes
@pytest.mark.parametrize(
    "words", [("w.pt",), ("w.safetensors",), ("folder", "--format", "hf")], ids=lambda one: one[0]
)
def test_a_full_disk_is_named_and_leaves_nothing(words):
    if "hf" in words:
        from pretrained import tiny

        train(*tiny("gpt2"), *COMMON, "trainer.max_steps=1", "run_dir=run")
    else:
        train(*POINTS, "model.hidden_size=256", "run_dir=run")
    Path("out").mkdir()
    process = Process(
        "export", "run", f"out/{words[0]}", *words[1:], prepare=partial(limit_file_size, 50_000)
    )
    process.wait(1)
    assert f"out/{words[0]}: File too large" in process.output
    assert "Traceback" not in process.output
    assert os.listdir("out") == []
