"""The default model for tables, and what its tasks do with several targets, against scikit-learn."""

import csv
import io
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import steadytrain
from helpers import COMMON, command, refused, train
from steadytrain.models import Tabular
from steadytrain.models.linear_start import fit_linear
from steadytrain.tasks import Classification

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
SCORES = X @ [[2, 0], [-1, 1], [0, 1], [0, 0]] + RANDOM.logistic(size=(600, 2))
TABLE = ("data=table", "data.path=t.csv", "trainer.max_epochs=3", *COMMON)


def write(**targets):
    rows = np.column_stack([X, *targets.values()])
    np.savetxt("t.csv", rows, "%.6g", ",", header=",".join([*"abcd", *targets]), comments="")


def held_out(*columns):
    rows = list(csv.DictReader(io.StringIO(command("predict", "run", "run/data/valid.parquet").out)))
    return [np.array([float(row[name]) for row in rows]) for name in columns]


def test_the_linear_start_is_a_ridge_or_a_logistic_regression():
    inputs, plain = torch.tensor(X), LogisticRegression(C=1e6).fit(X, SCORES[:, 0] > 0).coef_[0]
    targets = torch.tensor(SCORES).index_put(
        (torch.arange(9), torch.tensor(1)), torch.tensor(torch.nan).double()
    )
    np.testing.assert_allclose(
        fit_linear(inputs, targets, 2, False)[:-1].T, LinearRegression().fit(X, SCORES).coef_, atol=0.08
    )
    np.testing.assert_allclose(fit_linear(inputs, (targets > 0).double(), 2, True)[:-1, 0], plain, atol=0.2)
    np.testing.assert_allclose(
        fit_linear(inputs, (targets[:, 0] > 0).long(), 2, False)[:-1].diff()[:, 0], plain, atol=0.2
    )
    noise = torch.tensor(RANDOM.normal(size=(60, 50)))
    unpenalised = LinearRegression().fit(noise, SCORES[:60, 0]).coef_
    assert (
        fit_linear(noise, torch.tensor(SCORES[:60, 0]), 1, False)[:-1].norm()
        < np.linalg.norm(unpenalised) / 5
    )


def test_each_member_has_its_own_loss_and_their_mean_is_scored():
    torch.manual_seed(0)
    model, inputs, classes = Tabular(4, 3, members=3, dropout=0), torch.randn(5, 4), torch.arange(5) % 3
    torch.nn.init.normal_(model.head.weight)
    output, members = Classification().step(model, (inputs, classes)), model(inputs, by_member=True)
    torch.testing.assert_close(
        output.objective / 5, torch.stack([F.cross_entropy(one, classes) for one in members]).mean()
    )
    assert (model(inputs) == members).all(2).sum(0).tolist() == [1] * 5
    torch.testing.assert_close(output.loss, F.cross_entropy(model.eval()(inputs), classes, reduction="none"))


@pytest.mark.many_runs
def test_several_numbers_are_scored_and_predicted_each_in_its_units():
    write(price=3e5 + 1e4 * SCORES[:, 0], **{"size m²": np.where(X[:, 3] > 1, np.nan, SCORES[:, 1] / 100)})
    assert "task=regression" in refused("train", *TABLE, "data.target=[price,size m²]")
    log = train(*TABLE, "data.target=[price,size m²]", "task=regression", "run_dir=run").err
    scores, rows = json.loads(command("evaluate", "run").out), held_out("row in source")[0].astype(int)
    for name, tag in ("price", "val/price/rmse"), ("size m²", "val/size_m²/rmse"):
        wanted, found = held_out(name, f"prediction_{name}")
        assert scores[tag] == pytest.approx(np.nanmean((wanted - found) ** 2) ** 0.5, rel=1e-4)
        assert scores[tag] < 0.85 * np.nanstd(wanted)
    trivial = np.mean((SCORES[rows, 0] - np.delete(SCORES[:, 0], rows).mean()) ** 2) ** 0.5 * 1e4
    assert (
        f"val/price/rmse is {scores['val/price/rmse']:.5g}, where the training mean gives {trivial:.5g}."
        in log
    )


@pytest.mark.many_runs
def test_several_numbers_keep_their_weights_under_a_users_loss_and_their_outputs_under_init_from():
    write(big=1e6 * SCORES[:, 0], small=SCORES[:, 1] / 1000)
    overrides, own = (
        (*TABLE, "task=regression", "data.target=[big,small]"),
        "task.loss=torch.nn.functional.mse_loss",
    )
    plain = steadytrain.fit(*overrides, "run_dir=run").evaluate()
    assert steadytrain.fit(*overrides, own).evaluate()["val/loss"] == pytest.approx(
        plain["val/loss"], rel=0.05
    )
    swapped = steadytrain.fit(*overrides, "data.target=[small,big]", "init_from=run", "optimizer.lr=1e-9")
    assert swapped.evaluate() == pytest.approx(plain, rel=1e-3)
    write(big=SCORES[:, 0], small=np.where(X[:, 3] > 1, np.nan, SCORES[:, 1]))
    assert "Some rows have no 'small'" in refused("train", *overrides, own)


@pytest.mark.many_runs
def test_several_labels_are_scored_as_scikit_learn_does():
    write(p=SCORES[:, 0] > 0, q=SCORES[:, 1] > 1)
    train(*TABLE, "data.target=[p,q]", "run_dir=run")
    wanted, found = (np.column_stack(held_out(f"{prefix}p", f"{prefix}q")) for prefix in ("", "probability_"))
    expected = {
        "val/loss": metrics.log_loss(wanted.ravel(), found.ravel()),
        "val/accuracy": 1 - metrics.hamming_loss(wanted, found > 0.5),
        "val/macro_f1": metrics.f1_score(wanted, found > 0.5, average="macro"),
        "val/auroc": metrics.roc_auc_score(wanted, found),
        "val/q/auroc": metrics.roc_auc_score(wanted[:, 1], found[:, 1]),
    }
    scores = json.loads(command("evaluate", "run").out)
    assert {tag: scores[tag] for tag in expected} == pytest.approx(expected, rel=1e-4)
    assert scores["val/auroc"] > 0.75


@pytest.mark.many_runs
@pytest.mark.parametrize("model", ["tabular", "mlp"])
def test_a_regressions_model_predicts_in_the_targets_units(model):
    write(price=3e5 + 1e4 * SCORES[:, 0])
    overrides = *TABLE, "data.target=price", "task=regression"
    run = steadytrain.fit(*overrides, f"model={model}", "run_dir=run")
    assert run.model(torch.zeros(1, 4)).item() == pytest.approx(3e5, rel=0.02)
    assert run.evaluate()["val/loss"] == run.best["value"]
    again = steadytrain.fit(*overrides, "optimizer.lr=1e-4", model=run.model)
    assert again.best["value"] == pytest.approx(run.best["value"], rel=0.2)
    assert again.model(torch.zeros(1, 4)).item() == pytest.approx(3e5, rel=0.02)


@pytest.mark.many_runs
def test_the_defaults_learn_what_no_linear_model_can_and_pass_the_check():
    write(y=np.sin(3 * X[:, 0]) * np.sign(X[:, 1]))
    overrides = "data=table", "data.path=t.csv", "data.target=y", "task=regression", *COMMON
    assert steadytrain.fit(*overrides).evaluate()["val/rmse"] < 0.3  # the mean gives 0.7
    command("check", *overrides)
