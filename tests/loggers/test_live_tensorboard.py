"""A TensorBoard server that stays up while the run is rewound."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
import tensorboard_data_server

from helpers import POINTS, SIGNALLER, Process, lines, train, wait_until

TAGS = "train/loss_step", "val/loss"
RUN = (*POINTS, SIGNALLER, "trainer.max_epochs=4", "run_dir=run")
ROLLING_BACK = (
    "+policy.ask={_target_:toys.Asker,request:alarm,step:20}",
    "policy.spike.action=rollback",
    "policy.spike.lookback=4",
    "policy.spike.every=5",
)


@contextmanager
def serving(rust):
    """Yields a function that gives a tag's points."""
    words = ["--logdir", ".", "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", *words, f"--load_fast={rust}".lower()], stderr=log
        )
    try:
        wait_until(lambda: "Press CTRL+C" in Path("server.log").read_text())
        address = re.search(r"http://127\.0\.0\.1:\d+", Path("server.log").read_text())[0]

        def points(tag):
            url = f"{address}/data/plugin/scalars/scalars?run=run/tensorboard&tag={tag}"
            try:
                with build_opener(ProxyHandler({})).open(url) as response:
                    return [(step, value) for _, step, value in json.load(response)]
            except HTTPError:  # it has not read the tag yet
                return []

        yield points
    finally:
        server.terminate()
        server.wait()


def wait_for_the_record(points):
    for tag in TAGS:
        logged = [(one[one["axis"]], pytest.approx(one[tag], rel=1e-6)) for one in lines("run") if tag in one]
        wait_until(lambda tag=tag, logged=logged: points(tag) == logged, pause=0.25)


@contextmanager
def held_at(step, *overrides):
    process = Process("train", *overrides, HOLD_AT=step)
    try:
        wait_until(Path(f"holding-{process.pid}").exists)
        yield process
    finally:
        process.kill()


@pytest.mark.processes
@pytest.mark.parametrize("rust", [False, True], ids=["python", "rust"])
def test_it_follows_a_resume_and_a_rollback_and_no_curve_doubles_back(rust):
    if rust and not tensorboard_data_server.server_binary():
        pytest.skip("this platform has only the Python loader")
    with serving(rust) as points:
        with held_at(11, *RUN, *ROLLING_BACK):  # killed five steps after its checkpoint
            wait_for_the_record(points)
        train("resume=run", "optimizer.lr=0.01", "until=8")
        wait_for_the_record(points)
        assert [step for step, _ in points(TAGS[0])] == list(range(1, 9))
        with held_at(19, "resume=run") as process:
            wait_for_the_record(points)
            Path("go").touch()
            process.wait(0)
        wait_for_the_record(points)
        assert [step for step, _ in points(TAGS[0])] == [*range(1, 16), *range(21, 25)]
    assert not re.search(r"^E\d{4} ", Path("server.log").read_text(), re.M)
