"""What a page holds. test_browser.py uses it."""

import base64
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import COMMON, POINTS, ROOT, command, drop_checksums, lines, record, refused, train, values
from steadytrain.loggers.curves import Curve
from steadytrain.report.curves import clock, fitted, thinned


def runs_on(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', Path(page).read_text())[1])["runs"]


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_spikes_ends_and_means(seed):
    random = np.random.default_rng(seed)
    steps = np.arange(1, random.integers(50_000, 100_000))
    noise = random.random(len(steps))
    spikes = {
        int(at): float(random.choice([-50, 50])) for at in np.arange(20) * 2400 + random.integers(1, 1000, 20)
    }
    noise[np.array(list(spikes)) - 1], noise[49_000] = list(spikes.values()), np.nan
    thin = thinned(Curve(steps, noise), 100)
    kept = dict(zip(thin["x"], thin["y"], strict=True))
    assert spikes.items() <= kept.items() and len(kept) <= 202 and thin["broken"] == [49_001]
    assert (thin["x"][0], thin["x"][-1]) == (1, steps[-1]) and thin["x"] == sorted(kept)
    assert list(kept.values()) == pytest.approx(noise[np.array(thin["x"]) - 1], rel=1e-5)
    assert np.mean(thin["means"]["y"]) == pytest.approx(np.nanmean(noise), rel=1e-2)


def test_long_curves_share_the_room_that_short_ones_leave():
    random = np.random.default_rng(0)
    curves = {
        f"tag{size}": Curve(np.arange(size), -1e-5 * random.random(size)) for size in (100, 99_999, 100_000)
    }
    thin = fitted(curves, 60_000)
    assert 50_000 < len(json.dumps(thin, separators=(",", ":"))) < 70_000
    assert len(thin["tag100"]["x"]) == 100


def test_time_is_the_epochs_and_then_the_logged_steps():
    epochs, steps = (
        Curve(np.array([10, 20]), np.array([1.0, 2.0])),
        Curve(np.array([15, 25, 30]), np.full(3, 0.5)),
    )
    assert clock({"time/epoch": epochs, "time/step": steps}) == {
        "x": [0, 10, 20, 25, 30],
        "y": [0, 1, 3, 5.5, 8],
    }
    assert clock({}) is None


def test_each_figure_is_said_to_be_of_the_best_or_the_last_weights():
    ruin = ("+policy=schedule", "policy.schedule.epoch2value_multiplier={1:200}")
    log = train(*POINTS, *ruin, "+data.test={_target_:toys.Points,size:9,seed:2}", "run_dir=run").err
    (best, last), test = values("run", "val/loss"), record("run")["metrics"]["test/loss"]
    assert best < last and f"Test of the weights of step 6, the best by val/loss: test/loss {test:.5g}" in log
    older = record("run")
    del older["tested_step"]
    drop_checksums("run")
    for _ in range(2):
        said = dict(line.partition(": ")[::2] for line in command("report", "run").out.splitlines())
        assert re.fullmatch(
            f"val/loss {best:.5g}, .*, test/loss {test:.5g}, .*", said["Best weights, of step 6"]
        )
        assert re.fullmatch(f"val/loss {last:.5g}(, val/[^,]*)*", said["Last weights, of step 12"])
        Path("run/run.json").write_text(json.dumps(older))
    (run,) = runs_on("run/report.html")
    assert run["curves"]["train/loss_step"]["y"] == pytest.approx(values("run", "train/loss_step"), rel=1e-5)
    assert run["curves"]["val/loss"]["x"] == [line["step"] for line in lines("run", "epoch")]


@pytest.mark.many_runs
def test_runs_sweeps_and_a_released_folder_share_a_page():
    train("-m", *POINTS, "optimizer.lr=0.1,0.2,-1", "run_dir=sweep", expect=1)
    for name, seed in ("a/run", 0), ("b/run", 1), ("again", 1):
        train(*POINTS, f"seed={seed}", f"run_dir={name}")
    train("branch=a/run@4", "optimizer.lr=0.4", "run_dir=branch")
    shutil.copytree(ROOT / "tests/fixtures/format_1/run", "old")
    Path("sweep/leaderboard.csv").unlink()
    said = command(
        "report", "a/run", "b/run", "again", "branch", "old", "sweep", "./again/", "--output", "x/page.html"
    )
    runs = runs_on("x/page.html")
    by_name = {run["name"]: run for run in runs}
    assert by_name.keys() == {
        "a/run",
        "b/run",
        "again",
        "branch",
        "old",
        "sweep optimizer.lr=0.2",
        "sweep optimizer.lr=0.1",
    }
    assert [name for name, run in by_name.items() if run["setting"] == by_name["again"]["setting"]][:3] == [
        "a/run",
        "b/run",
        "again",
    ]
    assert by_name["again"]["isSpare"] != by_name["b/run"]["isSpare"]
    assert [name for name, run in by_name.items() if run["board"]] == ["old"]
    assert [(mark["step"], mark["kind"]) for mark in by_name["branch"]["marks"]] == [(4, "branch")]
    assert (5, "incident") in [(mark["step"], mark["kind"]) for mark in by_name["old"]["marks"]]
    assert by_name["branch"]["settings"]["optimizer.lr"] == "0.4"
    assert "at least 1 incident" in command("report", "old").out
    assert "optimizer.lr=-1" in said.out and not Path("sweep/leaderboard.csv").exists()


def test_a_mistake_loses_no_file():
    shutil.copytree(ROOT / "tests/fixtures/format_1/run", "old")
    Path("notes.txt").write_text("mine")
    for output in "old", "notes.txt":
        assert "is not a page" in refused("report", "old", "--output", output)
    assert "missing is not a run folder" in refused("report", "old", "missing")
    assert "holds no run or sweep" in refused("report", "old/data")
    assert not list(Path().rglob("*.html"))


@pytest.mark.parametrize("poison", ["nan", "1e15"])
def test_a_bad_sample_is_blamed_for_a_divergence_and_the_rate_is_not(poison):
    """A huge one ruins the weights, and the run diverges only in a later step."""
    watching = ("policy.spike.warmup=1", "trainer.clip_norm=null", "data.shuffle=false")
    train(
        *POINTS,
        *watching,
        "+data.train.poison=40",
        f"+data.train.poison_by={poison}",
        "run_dir=run",
        expect=3,
    )
    said = command("report", "run").out
    assert "sample 40 stood out" in said and "rate" not in said
    (advice,) = (line for line in said.splitlines() if "action=skip" in line)
    command(*shlex.split(advice)[1:], "run_dir=skipping")
    assert record("skipping")["status"] == "completed"


def test_validations_that_are_not_numbers_are_the_first_thing_said():
    train(*POINTS, "+data.valid.poison=3", "+data.valid.poison_by=nan", "run_dir=run")
    assert (
        command("report", "run").out.splitlines()[1]
        == "At every validation, val/loss was not a finite number."
    )


def test_the_worst_images_are_kept_with_their_files():
    random = np.random.default_rng(0)
    for at in range(40):
        (path := Path(f"photos/{'ab'[at % 2]}/{at}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (12, 16, 3), np.uint8)).save(path)
    train(
        "data=image_folder",
        "data.path=photos",
        "data.size=8",
        "model.width=4",
        "trainer.max_steps=1",
        *COMMON,
        "run_dir=run",
    )
    command("report", "run")
    row = r'<td>(\w)</td><td>\w</td><td>[\d.]+</td><td><img alt="image" src="data:image/png;base64,([^"]*)"></td><td>(.*?)</td>'
    shown = re.findall(row, Path("run/report.html").read_text())
    assert (
        len(shown)
        == round(
            (1 - values("run", "val/accuracy")[0]) * len(json.loads(Path("run/data/valid.json").read_text()))
        )
        > 0
    )
    for target, encoded, name in shown:
        picture = Image.open(io.BytesIO(base64.b64decode(encoded)))
        assert name[0] == target and np.array_equal(picture, Image.open(f"photos/{name}"))
