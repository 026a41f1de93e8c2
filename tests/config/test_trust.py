"""One's own runs and a stranger's, and limits on what is read."""

import json
import os
import shutil
from pathlib import Path

import pytest

from faults import cap_memory
from helpers import POINTS, Process, checkpoint, command, drop_config_copy, fingerprint, refused, train
from steadytrain.files import limits
from steadytrain.runs import checksums


@pytest.mark.many_runs
def test_ones_own_run_needs_no_trust_and_a_copy_of_all_of_it_does(monkeypatch):
    train(*POINTS, "task.loss=toys.two_part_loss", "run_dir=run")
    shutil.move("run", "moved")
    command("evaluate", "moved")
    train("resume=moved", "trainer.max_epochs=3")
    shutil.copytree("moved", "run")
    assert "task.loss=toys.two_part_loss" in refused("evaluate", "run")
    train("resume=run", "trust=true", "trainer.max_epochs=4")
    assert "--trust" in refused("evaluate", "run")  # it has not become one's own
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").absolute()))
    assert "trust=true" in refused("train", "resume=moved")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run"
    train(*POINTS, f"run_dir={path}")
    return path


@pytest.fixture
def strangers(original):
    return shutil.copytree(original, Path("run"))


@pytest.mark.parametrize(
    "name", ["train.log", ".lock", "config.yaml", "tensorboard", "checkpoints/step_000000012/shared.pt"]
)
def test_links_in_a_strangers_folder_are_not_followed(name, strangers):
    Path("outside").mkdir()
    shutil.move(strangers / name, "outside/it")
    (strangers / name).symlink_to(Path("outside/it").absolute())
    before = fingerprint("outside")
    for words in (
        "train resume=run trainer.max_epochs=3",
        "evaluate run",
        "report run",
        "export run w.pt",
        "watch run",
    ):
        assert f"{name} is a link out of the folder" in refused(*words.split())
    assert "a link out" in refused("train", *POINTS, "run_dir=run")
    assert fingerprint("outside") == before
    command("export", "run", "w.pt", "--trust")


def test_links_in_ones_own_folder_and_in_a_strangers_sweep():
    Path("scratch").mkdir()
    train("-m", *POINTS, "seed=0", "run_dir=sweep")
    (run,) = Path("sweep").glob("*/config.yaml")
    shutil.move(run.parent / "checkpoints", "scratch")
    (run.parent / "checkpoints").symlink_to(Path("scratch/checkpoints").absolute())
    command("evaluate", run.parent)
    train("-m", *POINTS, "seed=0", "run_dir=sweep")
    shutil.copytree("sweep", "copy", symlinks=True)
    assert "a link out" in refused("report", "copy")
    assert "a link out" in refused("train", "-m", *POINTS, "seed=0", "run_dir=copy")


def test_a_manifest_cannot_name_a_file_outside(strangers):
    manifest = json.loads((checkpoint("run") / "manifest.json").read_text())
    manifest["files"]["../../../elsewhere"] = "0"
    checksums.write_json(checkpoint("run") / "manifest.json", manifest)
    assert "names a file outside" in refused("export", "run", "w.pt")


@pytest.mark.parametrize("flags", [(), ("-m",)])
def test_a_url_is_no_run_dir(flags):
    assert "s3:// is a URL" in refused("train", *flags, *POINTS, "run_dir=s3://bucket/run")
    assert list(Path().iterdir()) == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}x]\n" for at in range(12))
HUGE = 2**33  # a sparse file


@pytest.mark.processes
@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("config.yaml", BOMB, "more than 100,000"),
        ("config.yaml", "a: &a [*a]", "nested more than 32"),
        ("config.yaml", "a: " + "[" * 500, "nested more than 32"),
        ("config.yaml", HUGE, "larger than 4 MB"),
        ("run.json", "[" * 10**5, "nested more than 32"),
        ("run.json", '{"format_version": 1, "best": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("run.json", HUGE, "larger than 64 MB"),
        ("checkpoints/*/manifest.json", HUGE, "larger than 64 MB"),
        ("metrics.jsonl", HUGE, "longer than 4 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_past_a_limit_the_refusal_needs_little_memory(name, content, told, strangers):
    drop_config_copy(strangers)
    for path in strangers.glob(name):
        os.truncate(path, content) if content == HUGE else path.write_text(content)
    words = ("report", "run") if name == "metrics.jsonl" else ("export", "run", "w.pt")
    process = Process(*words, prepare=cap_memory)
    process.wait(2)
    assert told in process.output


def test_limits_on_the_command_and_on_the_files_that_it_names():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/bomb.yaml").write_text(BOMB)
    assert "more than 100,000" in refused("train", "experiment=bomb", "--config-dir", "mine")
    assert "nested more than 32" in refused("train", "+a=" + "[" * 999 + "]" * 999)
    grid = ("seed=range(0,1000000)", "optimizer.lr=range(1,1001)", "model=lstm,transformer")
    assert "2,000,000,000 jobs" in refused("train", "-m", *grid)
    assert not Path("outputs").exists()


def test_aliases_and_nesting_within_the_limits_pass():
    limits.check_yaml("a: &a {b: [1, 2]}\nc: *a\nd: " + "[" * 31 + "]" * 31, "it")
