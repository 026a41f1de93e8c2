"""Whole-split scores against scikit-learn's."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import steadytrain
from helpers import COMMON, POINTS, tensorboard_media, train, values
from steadytrain.contracts import Output, Policy
from steadytrain.tasks import Classification, scores


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_equal_scikit_learns():
    from sklearn import metrics

    random = np.random.default_rng(0)
    for _ in range(40):
        size, classes = random.integers(2, 40), random.integers(1, 6)
        targets, predictions = random.integers(classes, size=size), random.integers(classes + 1, size=size)
        assert scores.macro_f1(targets, predictions) == pytest.approx(
            metrics.f1_score(targets, predictions, average="macro")
        )
        assert scores.matthews_correlation(targets, predictions) == pytest.approx(
            metrics.matthews_corrcoef(targets, predictions)
        )
        tied, is_positive = random.integers(4, size=size).astype(float), np.arange(size) % 2 == 0
        assert scores.auroc(is_positive, tied) == pytest.approx(metrics.roc_auc_score(is_positive, tied))
    assert math.isnan(scores.auroc(np.ones(3, bool), np.arange(3.0)))


def test_a_run_scores_the_whole_split_without_its_ignored_labels():
    from sklearn import metrics

    torch.manual_seed(0)
    x = torch.randn(101, 2)
    y = (x[:, 0] + torch.randn(101) > 0.5).long()
    labels = y.masked_fill(torch.arange(101) % 7 == 0, -100)
    run = steadytrain.fit(
        "trainer.max_epochs=1",
        "data.batch_size=8",
        *COMMON,
        "run_dir=run",
        model=nn.Linear(2, 2),
        train=(x, y),
        valid=(x, labels),
    )
    logits, truth = run.model(x).detach()[labels >= 0], y[labels >= 0]
    expected = {
        "val/macro_f1": metrics.f1_score(truth, logits.argmax(1), average="macro"),
        "val/mcc": metrics.matthews_corrcoef(truth, logits.argmax(1)),
        "val/auroc": metrics.roc_auc_score(truth, logits.softmax(1)[:, 1]),
    }
    assert {tag: run.metrics[tag] for tag in expected} == pytest.approx(expected)
    ((_, table),) = tensorboard_media("run")["val/confusion_matrix"]
    counts = [[int(cell) for cell in line.split()[1:]] for line in table.splitlines()[1:]]
    assert counts == metrics.confusion_matrix(truth, logits.argmax(1)).tolist()


def test_with_many_classes_the_commonest_mistakes_are_listed():
    table = scores.confusion_matrix(np.array([0, 90, 90, 3]), np.array([0, 7, 7, 4]), None)
    assert [line.split() for line in table.splitlines()[1:]] == [["90", "7", "2"], ["3", "4", "1"]]


class OwnF1(Classification):
    def step(self, model, batch):
        output = super().step(model, batch)
        return Output(output.loss, output.count, metrics={"macro_f1": 7 * output.count}, arrays=output.arrays)


class OwnCorrelation(Policy):
    def epoch_finished(self, event):
        return {"val/mcc": 8}


def test_a_users_own_score_of_the_same_name_wins():
    metric = (
        "+metrics.mcc={function:toys.recall,batch:{truth:target},output:{guess:prediction},kwargs:{label:0}}"
    )
    train(*POINTS, metric, metric.replace("mcc", "recall"), "run_dir=run")
    assert values("run", "val/mcc") == values("run", "val/recall")
    run = steadytrain.fit(*POINTS, "run_dir=live", task=OwnF1(), policies=[OwnCorrelation()])
    assert (run.metrics["val/macro_f1"], run.metrics["val/mcc"]) == (7, 8)
