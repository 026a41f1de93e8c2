"""How sure a sweep says that it is."""

import math
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
import scipy.stats

from helpers import COMMON, POINTS, record, train
from steadytrain.ranking.intervals import paired_difference
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.ranking.results import Repeat, Result
from steadytrain.runs import RunFolder
from steadytrain.runs.record import RunRecord, Start
from swept import jobs, leaderboard


def finished(setting, seed, score, fold=None, folds=None):
    start = Start(time="", versions={}, device="cpu", threads=1, processes=1)
    ended = RunRecord(
        status="completed", step=1, best={"metric": "val/loss", "value": score, "step": 1}, provenance=start
    )
    settings = {"x": str(setting), "seed": str(seed), "data.fold": str(fold)}
    job = Result(RunFolder(f"{setting}_{seed}_{fold}"), ended, settings)
    vars(job)["config"] = {
        "x": setting,
        "seed": seed,
        "data": {"fold": fold, "folds": folds},
        "checkpoint": {"metric": "val/loss", "mode": "min"},
    }
    return job


def judge(truths, draw_scores, sweeps):
    """Returns the share of intervals that hold the truth, and of sweeps that tell the best setting from all others.

    `draw_scores` gives an array by setting, fold and seed.
    """
    random, held, found = np.random.default_rng(0), [], []
    for _ in range(sweeps):
        scores = draw_scores(random)
        folds = scores.shape[1] if scores.shape[1] > 1 else None
        board = Leaderboard(
            [
                finished(setting, seed, float(score), fold, folds)
                for (setting, fold, seed), score in np.ndenumerate(scores)
            ]
        )
        winner, *others = (truths[int(row.jobs[0].settings["x"])] for row in board.rows)
        held += [
            one.low <= truth - winner <= one.high
            for truth, one in zip(others, board.differences, strict=True)
        ]
        found.append(winner == min(truths) and all(one.is_clear for one in board.differences))
    return mean(held), mean(found)


def simulate(truths, folds=1, seeds=1, of_seed=0.3, spreads=1, sweeps=400):
    """A seed and a fold move all settings alike. Beside that each setting has its luck, which its folds partly share."""

    def draw_scores(random):
        def noise(*axes):
            return random.normal(size=axes)

        settings = len(truths)
        of_data = noise(settings, 1, 1) / folds**0.5 + noise(settings, folds, 1) * (1 - 1 / folds) ** 0.5
        luck = (
            of_data + of_seed * noise(settings, 1, seeds) * (seeds > 1) + 0.3 * noise(settings, folds, seeds)
        )
        luck = luck if folds > 1 else noise(settings, 1, seeds)
        return (
            np.reshape(truths, (-1, 1, 1)) + 5 * noise(folds, seeds) + np.reshape(spreads, (-1, 1, 1)) * luck
        )

    return judge(truths, draw_scores, sweeps)


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "sweep",
    [
        {"truths": [0, 0], "seeds": 2, "sweeps": 3000},
        {"truths": [0, 0.5], "seeds": 5, "sweeps": 3000},
        {"truths": [0] * 10, "seeds": 5},
        {"truths": [0] * 27, "seeds": 3, "sweeps": 200},
        {"truths": [0, 0, 0.5, 1, 3], "seeds": 3, "spreads": [0.1, 5, 1, 1, 0.1]},
        {"truths": [0, 0], "folds": 5, "sweeps": 3000},
        {"truths": [0, 0, 0.5, 1, 3], "folds": 10},
        {"truths": [0] * 5, "folds": 5, "seeds": 2, "of_seed": 5},
        {"truths": [0, 0, 1], "folds": 2, "seeds": 5},
    ],
    ids=str,
)
def test_the_intervals_cover_the_true_differences(sweep):
    assert simulate(**sweep)[0] >= 0.94


@pytest.mark.parametrize(
    "sweep",
    [
        {"truths": [0, 3], "seeds": 5},
        {"truths": [0, *[3] * 9], "seeds": 10},
        {"truths": [0, 6, 6, 7], "folds": 5, "seeds": 3},
    ],
    ids=str,
)
def test_a_real_winner_is_found(sweep):
    covered, found = simulate(**sweep, sweeps=60)
    assert found >= 0.85 and covered >= 0.9


def test_the_intervals_hold_for_models_that_are_really_cross_validated():
    """Least squares on one of six equally useful inputs. So all are equal on new data, and each sample favours some."""

    def draw_scores(random):
        inputs = random.normal(size=(6, 5, 1, 20))
        targets = inputs.sum(0) + random.normal(size=inputs.shape[1:])
        products, squares = (inputs * targets).sum(-1, keepdims=True), (inputs**2).sum(-1, keepdims=True)
        slopes = (products.sum(1, keepdims=True) - products) / (squares.sum(1, keepdims=True) - squares)
        return ((slopes * inputs - targets) ** 2).mean(-1)

    assert judge([0] * 6, draw_scores, 400)[0] >= 0.94


def test_the_interval_is_the_published_one():
    differences = [0.5, 0.7, 0.4, 0.9, 0.65]
    by_seed = {Repeat("0", "0", str(at)): one for at, one in enumerate(differences)}
    by_fold = {Repeat("0", str(at), "0"): one for at, one in enumerate(differences)}
    test = scipy.stats.ttest_1samp(differences, 0)
    for settings, level in (2, 0.95), (10, 0.99):
        found = paired_difference(by_seed, dict.fromkeys(by_seed, 0.0), settings, 0.2)
        assert (found.low, found.high) == pytest.approx(test.confidence_interval(level))
    found = paired_difference(by_fold, dict.fromkeys(by_fold, 0.0), 2, 0.2)
    assert found.high - found.mean == pytest.approx(1.5 * (test.confidence_interval().high - found.mean))


def test_only_shared_repeats_are_paired():
    assert paired_difference({0: 1.0, 1: 5.0}, {1: 3.0, 2: 0.0}, 2, 0.2) == (2.0, None, None, 1)
    assert paired_difference({0: 1.0, 1: math.inf}, {0: 1.0, 1: 1.0}, 2, 0.2) == (None, None, None, 2)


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


@pytest.mark.many_runs
def test_the_default_seed_counts_once_when_seeds_are_added():
    grid = ("-m", *POINTS, "optimizer.lr=0.01,0.3")
    train(*grid, "run_dir=reused")
    for name in "reused", "fresh":
        assert "Caution" not in train(*grid, "seed=0,1", f"run_dir={name}").out
    reused, fresh = ([row | {"checkpoint": ""} for row in leaderboard(name)] for name in ("reused", "fresh"))
    assert reused == fresh and fresh[1]["pairs"] == "2"


@pytest.mark.many_runs
def test_settings_that_were_scored_on_other_rows_are_named():
    cut = ("-m", *(one for one in POINTS if "data.valid" not in one), "data.valid_fraction=0.3")
    assert "other rows" not in train(*cut, "optimizer.lr=0.1,0.2").out
    assert "scored on other rows" in train(*cut, "data.train.seed=0,1").out


def test_the_winners_test_is_shown_apart_and_has_no_say():
    wrongly_labelled = "+data.test={_target_:toys.Points,size:1,seed:0,poison:0,poison_by:3}"
    summary = train("-m", *POINTS, wrongly_labelled, "optimizer.lr=1e-4,0.3", "run_dir=sweep").out
    slow, fast = (
        record(*jobs("sweep", f"optimizer.lr={rate}"))["metrics"]["test/loss"] for rate in (0.0001, 0.3)
    )
    assert slow < fast and "Winner: optimizer.lr=0.3," in summary
    assert f"\nIts test, which had no say: test/loss {fast:.6g}" in summary
    assert "test" not in Path("sweep/leaderboard.csv").read_text().splitlines()[0]


@pytest.mark.corpora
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
