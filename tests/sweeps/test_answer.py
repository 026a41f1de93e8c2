"""How sure a sweep says that it is."""

import math
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

from helpers import COMMON, POINTS, record, train
from steadytrain.runs import RunFolder
from steadytrain.sweeps.folder import SweepJob
from steadytrain.sweeps.leaderboard import Leaderboard
from steadytrain.sweeps.ranking import paired_difference
from swept import jobs, leaderboard


def finished(setting, seed, score):
    ended = {
        "status": "completed",
        "step": 1,
        "best": {"value": score, "step": 1},
        "provenance": {"threads": 1},
    }
    job = SweepJob(
        RunFolder(f"{setting}_{seed}"), [f"x={setting}", f"seed={seed}"], "train", "", 0, False, ended
    )
    vars(job)["config"] = {"x": setting, "seed": seed, "checkpoint": {"metric": "val/loss", "mode": "min"}}
    return job


def coverage(truths, repeats, sweeps):
    """The share of rows whose interval holds their true difference from the winner. A seed moves all settings alike."""
    random, held = np.random.default_rng(0), []
    for _ in range(sweeps):
        scores = (
            np.array(truths)[:, None]
            + random.normal(0, 5, repeats)
            + random.normal(size=(len(truths), repeats))
        )
        board = Leaderboard([finished(*place, float(score)) for place, score in np.ndenumerate(scores)])
        winner, *others = (truths[int(row.jobs[0].settings["x"])] for row in board.rows)
        held += [
            one.low <= truth - winner <= one.high
            for truth, one in zip(others, board.differences, strict=True)
        ]
    return mean(held)


@pytest.mark.parametrize(("truths", "repeats"), [((0, 0), 2), ((0, 0.5), 5), ((0, 3, 4), 3)])
def test_the_interval_covers_the_true_difference_95_times_in_100(truths, repeats):
    assert coverage(truths, repeats, 1000) == pytest.approx(0.95, abs=0.02)


@pytest.mark.slow
def test_the_luckiest_of_ten_equal_settings_is_flattered_as_the_docs_say():
    assert coverage([0] * 10, 5, 500) == pytest.approx(0.90, abs=0.015)


def test_only_shared_repeats_are_paired():
    assert paired_difference({0: 1.0, 1: 5.0}, {1: 3.0, 2: 0.0}) == (2.0, None, None, 1)
    assert paired_difference({0: 1.0, 1: math.inf}, {0: 1.0, 1: 1.0}) == (None, None, None, 2)


def test_the_last_line_names_the_settings_that_are_as_good():
    scores = {
        "best": (1, 2, 3),
        "same": (1, 2, 3),
        "close": (1.2, 1.9, 3),
        "worse": (1.1, 2.11, 3.1),
        "once": (9,),
    }
    board = Leaderboard([finished(name, *one) for name, each in scores.items() for one in enumerate(each)])
    assert board.summary(1).splitlines()[-1] == (
        "Without more repeats, these cannot be told apart from the winner at 95%: x=same; x=close; x=once (too few shared repeats)"
    )


@pytest.mark.slow
def test_the_default_seed_counts_once_when_seeds_are_added():
    grid = ("-m", *POINTS, "optimizer.lr=0.01,0.3")
    train(*grid, "run_dir=reused")
    for name in "reused", "fresh":
        assert "Caution" not in train(*grid, "seed=0,1", f"run_dir={name}").out
    reused, fresh = ([row | {"checkpoint": ""} for row in leaderboard(name)] for name in ("reused", "fresh"))
    assert reused == fresh and fresh[1]["pairs"] == "2"


def test_the_winners_test_is_shown_apart_and_has_no_say():
    wrongly_labelled = "+data.test={_target_:toys.Points,size:1,seed:0,poison:0,poison_by:3}"
    summary = train("-m", *POINTS, wrongly_labelled, "optimizer.lr=1e-4,0.3", "run_dir=sweep").out
    slow, fast = (
        record(*jobs("sweep", f"optimizer.lr={rate}"))["metrics"]["test/loss"] for rate in (0.0001, 0.3)
    )
    assert slow < fast and "Winner: optimizer.lr=0.3," in summary
    assert f"\nIts test, which had no say: test/loss {fast:.6g}" in summary
    assert "test" not in Path("sweep/leaderboard.csv").read_text().splitlines()[0]


@pytest.mark.slow
def test_five_folds_of_the_penguins_end_with_a_setting(corpora):
    table = (
        "data=table",
        f"data.path={corpora / 'penguins' / 'penguins.csv'}",
        "data.target=species",
        *COMMON,
    )
    folds = ("-m", *table, "trainer.max_epochs=3", "data.folds=5", "data.fold=0,1,2,3,4", "run_dir=sweep")
    assert "Winner: the only setting, with" in train(*folds, "optimizer.lr=0.01").out
    summary = train(*folds, "optimizer.lr=0.0001,0.01").out
    rows = leaderboard("sweep")
    assert "Winner: optimizer.lr=0.01, with" in summary and "data.fold" not in rows[0]
    assert [(row["count"], row["pairs"]) for row in rows] == [("5", ""), ("5", "5")]
    assert float(rows[0]["mean"]) == pytest.approx(
        mean(record(job)["best"]["value"] for job in jobs("sweep", "optimizer.lr=0.01"))
    )
