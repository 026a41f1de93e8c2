"""A loss is what the user wrote."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

import losses
import steadytrain
from helpers import (
    COMMON,
    OWN,
    SIGNALLER,
    assert_weights,
    refused,
    seeded,
    state,
    stop_and_resume,
    train,
    two_processes,
    values,
)
from ordinary import Partly
from steadytrain.contracts import Mean, Output, Task
from steadytrain.errors import UsageError
from toys import Points

SGD = ("optimizer=sgd", "optimizer.lr=0.02", "optimizer.momentum=0.5")


def drawn_case(draw):
    case = {
        "form": draw.choice(list(losses.FORMS)),
        "is_given": draw.random() < 0.4,
        "masked": draw.choice([0, 0.3, 0.7]),
        "batch": draw.choice([1, 5, 16, 41]),
        "accumulate": draw.choice([1, 2, 3]),
    }
    data = "{{_target_:losses.Masked,size:{},seed:{},share:" + str(case["masked"]) + "}}"
    own = ("task=custom", "task._target_=losses.Warming", f"+task.form={case['form']}")
    run = (
        *("data=dataset", f"+data.train={data.format(45, 0)}", f"+data.valid={data.format(23, 1)}"),
        *(
            f"data.batch_size={case['batch']}",
            f"data.eval_batch_size={draw.choice([3, 8, 64])}",
            "data.shuffle=false",
        ),
        *("model=custom", "model._target_=losses.Drifting", f"trainer.accumulate={case['accumulate']}"),
        *([f"task.loss=losses.{case['form']}"] if case["is_given"] else own),
        *(*SGD, "trainer.max_epochs=2", "policy.spike=null", SIGNALLER, *COMMON),
    )
    return case, run


def plain_loop(form, is_given, masked, batch, accumulate):
    """Each step's batches are one batch to the loss. Returns the model, and its validation loss."""
    model, data, valid = seeded(losses.Drifting), losses.Masked(45, 0, masked), losses.Masked(23, 1, masked)
    optimizer, calls = torch.optim.SGD(model.parameters(), 0.02, 0.5), 0
    steps = zip(data.points.split(batch * accumulate), data.labels.split(batch * accumulate), strict=True)
    for x, y in 2 * list(steps):
        logits = []
        for part in x.split(batch):
            calls += 1
            logits.append(model(part) * (1 if is_given else losses.warmth(calls)))
        if (y != -100).any() or not form.startswith("labelled"):
            optimizer.zero_grad()
            losses.FORMS[form](torch.cat(logits), y).backward()
            optimizer.step()
    loss = losses.FORMS[form](
        model.eval()(valid.points) * (1 if is_given else losses.warmth(calls)), valid.labels
    )
    return model, loss.item() / (23 if "sum" in form.split("_") else 1)


@pytest.mark.many_runs
@pytest.mark.parametrize("seed", range(48))
def test_any_form_mask_batch_and_stop_gives_a_plain_loops_numbers(seed, monkeypatch):
    draw = random.Random(seed)
    case, run = drawn_case(draw)
    train(*run, "run_dir=run")
    model, loss = plain_loop(**case)
    assert_weights("run", model, rtol=1e-4, atol=1e-5)
    assert values("run", "val/loss")[-1] == pytest.approx(loss, rel=1e-4)
    steps = steadytrain.load("run").steps("train/loss_step")
    stop_and_resume(monkeypatch, draw.choice(steps[:-1]), *run, like="run")


@pytest.mark.processes
@pytest.mark.parametrize("form", losses.FORMS)
def test_two_processes_give_them_too(form):
    """Of 11 samples in a step, one process gets 6. The last step leaves the other with none."""
    data = "{{_target_:losses.Masked,size:{},seed:{},share:0.7}}"
    run = (
        *OWN,
        f"+data.train={data.format(45, 0)}",
        f"+data.valid={data.format(23, 1)}",
        "data.batch_size=11",
    )
    own = ("task=custom", "task._target_=losses.Plain", f"+task.form={form}")
    two_processes(
        *run, *own, "model=custom", "model._target_=losses.Drifting", "+model.pace=0", *SGD, "run_dir=run"
    )
    train(*run, *own, "model._target_=losses.Drifting", "+model.pace=0", *SGD, "run_dir=one")
    torch.testing.assert_close(state("run")["shared"]["model"], state("one")["shared"]["model"])
    assert values("run", "val/loss") == pytest.approx(values("one", "val/loss"), rel=1e-5)


class Written(Task):
    def __init__(self, function):
        self.function = function

    def step(self, model, batch):
        return self.function(model(batch[0]), batch[1])


def fit(function, *more):
    settings = ("trainer.max_epochs=2", "data.shuffle=false", "data.batch_size=41", *SGD, *COMMON, *more)
    model = seeded(losses.Drifting, pace=0)
    return steadytrain.fit(
        *settings, model=model, task=Written(function), train=Points(90, 0), valid=Points(50, 1)
    )


def contrastive(logits, labels):
    return F.cross_entropy(logits @ logits.T, torch.arange(len(logits))) + logits.square().mean()


def focal(logits, labels):
    return (1 - logits.softmax(1)[range(len(labels)), labels]).square().mean()


@pytest.mark.parametrize(
    ("written", "plain"),
    [(focal, focal), (lambda *pair: Mean(contrastive(*pair)), contrastive)],
    ids=["bare", "Mean"],
)
def test_a_scalar_has_a_plain_loops_bits(written, plain):
    run = fit(written, "optimizer.momentum=0")
    model, data = seeded(losses.Drifting, pace=0), Points(90, 0)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for x, y in 2 * list(zip(data.points.split(41), data.labels.split(41), strict=True)):
        optimizer.zero_grad()
        plain(model(x), y).backward()
        optimizer.step()
    assert_weights(run.path, model, rtol=0, atol=0)


def hits(logits, labels):
    return (logits.argmax(1) == labels).float()


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (contrastive, r"return Output\(Mean\(loss\)"),
        (lambda *pair: Output(focal(*pair), len(pair[1])), r"return Output\(Mean\(loss\)"),
        (lambda *pair: Output(focal(*pair), 1), r"return Output\(Mean\(loss\)"),
        (lambda x, y: Output(focal(x + torch.randn_like(x), y), len(y)), r"return Output\(Mean\(loss\)"),
        (lambda x, y: x[y == 0].square().mean(), r"over=mask.sum\(\)"),
        (lambda x, y: Output(x.square().sum(1), len(y), objective=x.square().mean()), r"objective=Mean\("),
        (lambda x, y: Output(Mean(focal(x, y)), parts={"size": x.square().mean()}), r'"size": Mean\('),
        (lambda x, y: Output(Mean(focal(x, y)), metrics={"hits": hits(x, y).mean()}), r'"hits": Mean\('),
    ],
)
def test_what_depends_on_the_cut_is_refused_with_the_line_to_write(function, line):
    with pytest.raises(UsageError, match=line):
        fit(function, "run_dir=run")
    assert not Path("run").exists()


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_random_loss_is_told_from_its_noise(reduce):
    run = fit(lambda x, y: reduce((x + torch.randn_like(x)).square().mean(1)), "optimizer.lr=1e-9")
    assert 1 < run.metrics["val/loss"] < 2


def test_a_mean_that_starts_at_zero_is_caught_when_it_moves():
    def late(logits, labels):
        is_right = hits(logits, labels) * (logits.softmax(1).amax(1) > 0.97)
        return Output(Mean(F.cross_entropy(logits, labels)), metrics={"sure": is_right.mean()})

    with pytest.raises(UsageError, match="'sure'"):
        fit(late, "optimizer.lr=3", "trainer.max_epochs=9", "run_dir=run")
    assert not any(values("run", "val/sure"))


def test_a_batch_that_slices_cannot_cut_is_probed_too():
    ragged = (*OWN, "data.collate=losses.flattened", "model._target_=losses.Drifting", "task=custom")
    assert "Mean(loss)" in refused("train", *ragged, "task._target_=losses.MeanAsSum")
    for collate in "time_first", "flattened":
        nearly_even = (f"data.collate=losses.{collate}", "task._target_=losses.NearlyEven")
        assert "over=mask.sum()" in refused("train", *ragged, *nearly_even)


def test_each_part_and_metric_has_its_own_count():
    def output(logits, labels):
        rare = labels == 0
        mean = Mean(logits[rare, 0].mean(), over=rare.sum())
        return Output(
            Mean(focal(logits, labels)),
            parts={"rare": mean},
            metrics={"rare": mean, "hits": hits(logits, labels)},
        )

    run, valid = fit(output, "data.eval_batch_size=2", "trainer.max_epochs=1"), Points(50, 1)
    logits = run.model(valid.points)
    expected = pytest.approx(logits[valid.labels == 0, 0].mean().item(), rel=1e-5)
    assert run.metrics["val/rare"] == expected == run.metrics["val/loss/rare"]
    assert run.metrics["val/hits"] == pytest.approx(hits(logits, valid.labels).mean().item())


def test_a_sum_beside_a_bare_loss_is_not_divided_by_that_ones_weights():
    def output(logits, labels):
        metrics = {"each": hits(logits, labels), "all": hits(logits, labels).sum()}
        return Output(F.cross_entropy(logits, labels, torch.tensor([1.0, 2, 7])), metrics=metrics)

    run, valid = fit(output, "trainer.max_epochs=1"), Points(50, 1)
    expected = pytest.approx(hits(run.model(valid.points), valid.labels).mean().item())
    assert run.metrics["val/each"] == expected == run.metrics["val/all"]


def test_parts_with_counts_of_their_own_add_up_to_the_splits_loss():
    run = (
        *OWN,
        "data.train._target_=ordinary.Partly",
        "data.valid._target_=ordinary.Partly",
        "task.loss=losses.two_counts",
    )
    train(*run, "model._target_=losses.Drifting", "trainer.max_epochs=1", "run_dir=run")
    valid, model = Partly(41, 1), steadytrain.load("run").model
    expected = sum(losses.two_counts(model(valid.points), valid.labels).values()).item()
    assert values("run", "val/loss") == pytest.approx([expected], rel=1e-5)
    assert "Mean(loss)" in refused("train", *run, "model._target_=losses.Drifting", "trainer.accumulate=2")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("kind", "launch"),
    [
        ("own", train),
        ("own", two_processes),
        ("torchmetrics", train),
        ("torchmetrics", two_processes),
    ],
)
def test_a_metric_object_sees_each_sample_of_its_split_once(kind, launch):
    """The weights stand still, so one prediction serves for all. A last batch of one leaves a process without any."""
    still = (
        "model._target_=losses.Drifting",
        "+model.pace=0",
        "optimizer=sgd",
        "optimizer.lr=1e-30",
        "update=sam",
    )
    sizes = ("data.train.size=81", "data.valid.size=33", "trainer.validate_every=4")
    run = (
        *OWN,
        *still,
        *sizes,
        "task=custom",
        "task._target_=losses.Scored",
        f"+task.kind={kind}",
        "run_dir=run",
    )
    launch(*run, "until=9")
    launch(*run)
    model = seeded(losses.Drifting, pace=0)
    for split, data in ("train", Points(81, 0)), ("val", Points(33, 1)):
        expected = f1_score(data.labels, model(data.points).argmax(1), average="macro")
        assert values("run", f"{split}/f1") == pytest.approx([expected] * 2)
    assert steadytrain.load("run").evaluate()["val/f1"] == pytest.approx(expected)


@pytest.mark.processes
def test_a_compiled_step_still_counts_ignored_labels():
    run = (
        *OWN,
        "data.train._target_=ordinary.Partly",
        "model._target_=losses.Drifting",
        "+model.pace=0",
        *SGD,
        "trainer.accumulate=2",
    )
    own = ("task=custom", "task._target_=losses.Plain", "+task.form=labelled_weighted")
    train(*run, *own, "run_dir=plain")
    train(*run, *own, "trainer.compile=true", "run_dir=compiled")
    assert values("compiled", "train/loss_step") == pytest.approx(
        values("plain", "train/loss_step"), rel=1e-4
    )


@pytest.mark.parametrize("is_over_labels", [True, False])
def test_a_mean_of_several_losses_is_over_their_labels_only_if_that_is_seen_to_hold(is_over_labels):
    def loss(logits, labels):
        other = F.cross_entropy(2 * logits, labels) if is_over_labels else logits.square().mean()
        return F.cross_entropy(logits, labels) + 0.4 * other

    data, model = losses.Masked(48, 0, 0.5), seeded(losses.Drifting, pace=0)
    settings = ("trainer.max_epochs=1", "data.shuffle=false", "data.batch_size=16", "trainer.accumulate=3")
    task = Written(lambda *pair: Mean(loss(*pair)))
    run = steadytrain.fit(*settings, *SGD, *COMMON, model=model, task=task, train=data, valid=data)
    plain, size = seeded(losses.Drifting, pace=0), 48 if is_over_labels else 16
    batches = zip(data.points.split(size), data.labels.split(size), strict=True)
    torch.stack([loss(plain(x), y) for x, y in batches]).mean().backward()
    torch.optim.SGD(plain.parameters(), 0.02).step()
    assert_weights(run.path, plain)
