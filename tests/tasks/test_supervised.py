from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from helpers import OWN, POINTS, lines, seeded, train, values
from ordinary import PARTLY_LABELLED, WEIGHTS, Assorted, Partly, masked_by_hand
from steadytrain.contracts import Mean, Output, Shard
from steadytrain.data import Datasets
from steadytrain.engine import Parallel
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.probe import Probe
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.state.attributes import Attributes
from steadytrain.tasks import Classification, Regression


@pytest.mark.parametrize(
    "variant",
    [
        "+data.train.as_dict=true +data.valid.as_dict=true task.target_key=label model.input_size=4",
        "data.collate=toys.collate_as_dict task.input_key=x",
        "+task.loss={_target_:torch.nn.CrossEntropyLoss}",
        "task.loss=torch.nn.functional.cross_entropy",
    ],
)
def test_other_batches_and_losses_give_the_same_numbers(variant):
    train(*POINTS, "run_dir=plain")
    train(*POINTS, *variant.split(), "run_dir=variant")
    for tag in ("train/loss_step", "val/loss", "val/accuracy"):
        assert values("variant", tag) == pytest.approx(values("plain", tag), rel=1e-5)


def test_a_loss_with_named_parts():
    train(*POINTS, "task.loss=toys.two_part_loss", "run_dir=run")
    line = lines("run", "step")[3]
    assert line["train/loss_step"] == pytest.approx(
        line["train/loss_step/fit"] + line["train/loss_step/size"]
    )


def test_regression_never_broadcasts():
    inputs, target = torch.randn(5, 1), torch.randn(5, dtype=torch.float64)
    output = Regression().step(torch.nn.Identity(), (inputs, target))
    torch.testing.assert_close(output.loss.mean(), F.mse_loss(inputs[:, 0], target.float()))
    with pytest.raises(UsageError, match=r"\(5, 5\)"):
        Regression().step(torch.nn.Identity(), (torch.randn(5, 5), target))


def doubled(prediction, target):
    return 2 * F.nll_loss(prediction.log_softmax(1), target, WEIGHTS, ignore_index=255)


def subset(prediction, target):
    return F.cross_entropy(prediction[target != 255], target[target != 255])


def over_split(task, prediction, target, size):
    """The means that a validation logs, for a model that returns its input."""
    parallel = Parallel(Processes())
    parallel.distribute(torch.nn.PReLU(init=1.0).to(prediction.dtype), task, torch.device("cpu"))
    data = Datasets(train=TensorDataset(prediction, target), batch_size=size, shuffle=False)
    evaluator = Evaluator(parallel, "fp32", None, Attributes({"model": parallel.model, "task": task}))
    rewound = partial(data.stream, "train", 0, Shard())
    Probe(evaluator, data, 0).check_evaluation("train", rewound)
    return evaluator.run("valid", rewound().one_pass()).metrics


@pytest.mark.parametrize("size", [1, 4, 7])
@pytest.mark.parametrize(
    ("loss", "label", "pixels"),
    [
        (None, -100, ()),
        (torch.nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), -100, ()),
        (torch.nn.CrossEntropyLoss(ignore_index=0), 0, ()),
        (torch.nn.CrossEntropyLoss(ignore_index=255), 255, (2, 5)),
        (partial(F.cross_entropy, weight=WEIGHTS, ignore_index=255), 255, (5,)),
        (doubled, 255, ()),
        (subset, 255, ()),
    ],
)
def test_ignored_labels_and_class_weights_give_the_whole_splits_value(loss, label, pixels, size, caplog):
    torch.manual_seed(0)
    logits, target = torch.randn(20, 3, *pixels), torch.randint(3, (20, *pixels))
    target[torch.rand(target.shape) < 0.3], target[4:8] = label, label
    metrics = over_split(Classification(loss=loss), logits, target, size)
    assert metrics["val/loss"] == pytest.approx((loss or F.cross_entropy)(logits, target).item(), rel=1e-6)
    assert metrics["val/accuracy"] == pytest.approx(
        (logits.argmax(1) == target)[target != label].float().mean().item()
    )
    assert not caplog.text


def test_a_mean_that_is_masked_by_hand_is_refused_and_may_give_its_count():
    def counted(prediction, target):
        return Output(F.cross_entropy(prediction, target, reduction="none"), (target >= 0).sum())

    torch.manual_seed(0)
    logits, target = torch.randn(12, 3), torch.tensor([-100, -100, 0, 1, 2, 0] * 2)
    whole = pytest.approx(F.cross_entropy(logits, target).item())
    assert over_split(Classification(loss=counted), logits, target, 8)["val/loss"] == whole
    with pytest.raises(UsageError, match=r"return Mean\(loss, over=mask.sum\(\)\)"):
        over_split(Classification(loss=masked_by_hand), logits, target, 6)
    declared = Classification(loss=lambda *pair: Mean(masked_by_hand(*pair), over=(pair[1] >= 0).sum()))
    assert over_split(declared, logits, target, 8)["val/loss"] == whole


def test_accuracy_leaves_out_a_label_that_the_loss_masks_by_hand():
    def without_padding(logits, target):
        return Output(
            F.multi_margin_loss(logits, target, reduction="none") * (target != 0), (target != 0).sum()
        )

    torch.manual_seed(0)
    logits, target = 5 * torch.randn(40, 3), torch.randint(3, (40,))
    expected = (logits.argmax(1) == target)[target != 0].float().mean().item()
    assert over_split(Classification(loss=without_padding), logits, target, 8)[
        "val/accuracy"
    ] == pytest.approx(expected)


@pytest.mark.parametrize("missing", [-999.0, 0.0, torch.nan])
def test_the_errors_leave_out_the_targets_that_the_loss_masks_but_not_those_where_it_is_flat(missing):
    def insensitive(prediction, target):
        known = ~target.isnan() & (target != missing)
        errors = (prediction - target.nan_to_num()).abs().sub(0.5).relu() * known
        return Output(errors.sum(), known.sum(), objective=errors.sum() + prediction.square().sum())

    torch.manual_seed(0)
    (prediction, target), known = torch.randn(2, 20, 3), torch.rand(20, 3) < 0.6
    metrics = over_split(Regression(loss=insensitive), prediction, target.masked_fill(~known, missing), 7)
    errors = (prediction - target)[known]
    assert metrics["val/mae"] == pytest.approx(errors.abs().mean().item())
    assert metrics["val/rmse"] == pytest.approx(errors.square().mean().sqrt().item())


def test_a_penalty_beside_the_loss_does_not_set_the_count():
    def penalised(prediction, target):
        return (prediction - target).abs().mean() + F.mse_loss(WEIGHTS, torch.ones(3))

    prediction, target = torch.rand(2, 10, 2)
    whole = pytest.approx(penalised(prediction, target).item(), rel=1e-6)
    assert over_split(Regression(loss=penalised), prediction, target, 7)["val/loss"] == whole


def test_one_logit_gets_no_accuracy():
    def binary(prediction, target):
        return F.binary_cross_entropy_with_logits(prediction[:, 0], target.float())

    assert list(over_split(Classification(loss=binary), torch.randn(4, 1), torch.arange(4) % 2, 4)) == [
        "val/loss"
    ]


def test_regression_keeps_float64_and_leaves_out_missing_targets():
    def known(prediction, target):
        return F.mse_loss(prediction[~target.isnan()], target[~target.isnan()])

    target = 1e9 + torch.arange(20, dtype=torch.float64).view(10, 2)
    assert over_split(Regression(), target + 2**-10, target, 3)["val/loss"] == 2**-20
    prediction = target + torch.arange(2)
    target[:5, 0] = torch.nan
    assert over_split(Regression(loss=known), prediction, target, 3)["val/loss"] == pytest.approx(10 / 15)


@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss, F.binary_cross_entropy_with_logits])
def test_weights_on_elements_count_as_torch_counts_them(function):
    def weighted(prediction, target):
        return function(prediction, target, weight=target.square())

    torch.manual_seed(0)
    prediction, target = torch.rand(2, 10, 2)
    whole = pytest.approx(weighted(prediction, target).item(), rel=1e-6)
    assert over_split(Regression(loss=weighted), prediction, target, 3)["val/loss"] == whole


@pytest.mark.parametrize("loss", ["task.loss=null", "task.loss=ordinary.weighted_loss"])
def test_a_batch_without_labels_adds_nothing(loss):
    blank = (
        *PARTLY_LABELLED,
        "+data.train.blank=[0,32]",
        "+data.valid.blank=[16,32]",
        "model._target_=ordinary.Assorted",
    )
    train(
        *OWN, *blank, loss, "optimizer=sgd", "optimizer.momentum=0.9", "trainer.clip_norm=null", "run_dir=run"
    )
    model, data, losses = seeded(Assorted), Partly(90, 0), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    for x, y in [*zip(data.points[32:].split(16), data.labels[32:].split(16), strict=True)] * 2:
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), y, None if "null" in loss else WEIGHTS))
        losses[-1].backward()
        optimizer.step()
    assert values("run", "train/loss_step") == pytest.approx([one.item() for one in losses], rel=1e-4)
    assert values("run", "train/skipped_steps") == [2, 2]


@pytest.mark.parametrize(
    ("overrides", "named", "code"),
    [
        ("task=custom task._target_=ordinary.NotScalars +task.where=step", "Output.metrics['by_class']", 2),
        (
            "task=custom task._target_=ordinary.NotScalars +task.where=split",
            "'by_class' of NotScalars.summarise",
            2,
        ),
        ("+metrics.counts={function:ordinary.per_class,output:{guess:prediction}}", "metrics.counts", 1),
    ],
)
def test_a_metric_that_is_not_a_scalar_is_refused_by_name(overrides, named, code):
    error = train(*POINTS, *overrides.split(), expect=code).err
    assert named in error
    assert "must be one number, not of shape (3,)" in error
