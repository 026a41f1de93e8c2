"""`steadytrain runs`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import POINTS, ROOT, SIGNALLER, Process, command, fingerprint, record, refused, train, wait_until


def listed(*words):
    return json.loads(command("runs", *words, "--json").out)


def old_run(path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / "run", path)
    return Path(path)


@pytest.mark.many_runs
def test_runs_are_listed_newest_first_with_the_settings_that_differ():
    train(*POINTS, "optimizer.lr=0.1", "run_dir=outputs/b")
    train(*POINTS, "optimizer.lr=0.2", "until=3", "run_dir=outputs/deep/c")
    train(*POINTS, "optimizer.lr=0.3", "seed=1", "until=1", "run_dir=outputs/a")
    train("resume=outputs/deep/c", "until=4")
    before = fingerprint("outputs")
    runs = listed()
    assert [(run["path"], run["status"], run["step"], run["best"]) for run in runs] == [
        ("outputs/a", "paused", 1, None),
        ("outputs/deep/c", "paused", 4, None),
        ("outputs/b", "completed", 12, record("outputs/b")["best"]),
    ]
    assert runs[0]["settings"] == {"optimizer.lr": 0.3, "seed": 1}
    _, *rows = (line.split() for line in command("runs").out.splitlines())
    assert rows[0] == ["outputs/a", "paused", "1", "seed=1", "optimizer.lr=0.3"]
    assert rows[2][:5] == ["outputs/b", "completed", "12", "val/loss", f"{runs[2]['best']['value']:.5g}"]
    assert [(run["path"], run["settings"]) for run in listed("outputs/b")] == [("outputs/b", {})]
    assert fingerprint("outputs") == before


def test_the_setting_that_sets_a_run_apart_shows_among_many():
    shared = "".join(f"part{n}:\n  _target_: ours.Part\n" for n in range(8))
    for name, config in {
        "a": f"{shared}decay: 0\n",
        "b": f"{shared}decay: 0.5\n",
        "c": f"{shared.replace('ours', 'theirs')}decay: 0\n",
    }.items():
        (old_run(f"outputs/{name}") / "config.yaml").write_text(config)
    (row,) = (line for line in command("runs").out.splitlines() if line.startswith("outputs/b"))
    assert row.endswith(" decay=0.5 and 3 more")


def test_no_runs():
    assert "outputs is not a folder" in refused("runs")
    Path("outputs/another_program").mkdir(parents=True)
    Path("outputs/another_program/config.yaml").write_text("a: 1\n")
    Path("outputs/circle").symlink_to(".")
    assert listed() == []
    assert command("runs").out == "There are no runs under outputs.\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", None),
        ("run.json", b""),
        ("run.json", b"[]"),
        ("run.json", b"\xff\x00"),
        ("run.json", b'{"format_version": 99}'),
        ("run.json", b'{"format_version": 2}'),
        ("run.json", b'{"format_version": 2, "status": "completed", "step": Infinity}'),
        ("run.json", b'{"format_version": 2, "status": "completed", "best": 3}'),
        ("run.json", b'{"format_version": 2, "status": "completed", "best": []}'),
        ("run.json", b'{"format_version": 2, "status": "completed", "provenance": {"time": 1}}'),
        ("config.yaml", None),
        ("config.yaml", b""),
        ("config.yaml", b"a: [1\n"),
        ("config.yaml", b"- 1\n"),
        ("config.yaml", b"a: &a [*a]\n"),
    ],
)
def test_a_damaged_folder_is_listed_as_such_beside_the_others(name, content):
    old_run("outputs/sound")
    path = old_run("outputs/broken") / name
    path.unlink() if content is None else path.write_bytes(content)
    sound, broken = sorted(listed(), key=lambda run: run["path"], reverse=True)
    assert (sound["status"], sound["step"], sound["settings"]) == (record(sound["path"])["status"], 6, {})
    assert broken["status"] == "damaged" and name in broken["reason"]
    assert broken["reason"] in command("runs").out


def test_a_pipe_is_not_read_and_control_characters_are_spelt_out():
    (old_run("outputs/pipe") / "run.json").unlink()
    os.mkfifo("outputs/pipe/run.json")
    old_run("outputs/a\x1b[2J")
    shown = command("runs").out
    assert "damaged" in shown and "outputs/a\\x1b[2J" in shown and "\x1b" not in shown


def test_a_run_is_listed_once_however_many_links_lead_to_it():
    old_run("outputs/run")
    Path("outputs/latest").symlink_to("run")
    Path("outputs/linked").symlink_to(old_run("elsewhere").absolute())
    assert sorted(run["path"] for run in listed()) == ["outputs/linked", "outputs/run"]


@pytest.mark.processes
def test_torch_is_never_imported():
    old_run("outputs/run")
    words = [sys.executable, "-X", "importtime", "-m", "steadytrain", "runs"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "outputs/run" in done.stdout and "yaml" in imported
    assert not imported & {"torch", "numpy", "hydra"}


@pytest.mark.processes
def test_a_killed_run_is_told_from_a_live_one():
    process = Process("train", *POINTS, SIGNALLER, "run_dir=outputs/run", HOLD_AT=8)
    try:
        wait_until(lambda: any(Path().glob("holding-*")))
        assert [(run["status"], run["step"]) for run in listed()] == [("running", 6)]
    finally:
        process.kill()
    assert [(run["status"], run["step"], run["best"]["step"]) for run in listed()] == [("killed", 6, 6)]
    train("resume=outputs/run")
    assert [(run["status"], run["step"]) for run in listed()] == [("completed", 12)]


@pytest.mark.many_runs
def test_a_sweeps_jobs_and_a_branch_are_listed():
    train("-m", *POINTS, "optimizer.lr=0.1,0.2", "run_dir=outputs/sweep")
    jobs = listed()
    assert [run["settings"] for run in jobs] == [{"optimizer.lr": 0.2}, {"optimizer.lr": 0.1}]
    train(f"branch={jobs[1]['path']}@6", "run_dir=outputs/branch")
    assert [run["path"] for run in listed()] == ["outputs/branch", *(run["path"] for run in jobs)]
    assert listed()[0]["settings"] == {"optimizer.lr": 0.1, "branch": f"{jobs[1]['path']}@6"}
    assert "Name one of the jobs" in refused("verify", "outputs/sweep")
