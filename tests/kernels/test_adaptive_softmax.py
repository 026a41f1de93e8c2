"""The adaptive softmax: its short way against its long one, and that against the definition."""

import json

import pytest
import torch

from helpers import (
    COMMON,
    LANGUAGE,
    SIGNALLER,
    command,
    record,
    refused,
    stop_and_resume,
    train,
    two_processes,
    values,
)
from steadytrain.kernels import AdaptiveSoftmax, TokenLosses, head_loss

COUNTS = torch.randperm(60, generator=torch.Generator().manual_seed(0))
RUN = (*LANGUAGE, "model.adaptive_cutoffs=[20,100]", "optimizer.lr=1", "trainer.max_epochs=2")


def layer_and_rows():
    torch.manual_seed(0)
    layer = AdaptiveSoftmax(8, COUNTS, [5, 20])
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    return layer, torch.randn(300, 8, requires_grad=True)


def test_a_rare_tokens_probability_is_its_clusters_times_its_own_within_that():
    layer, hidden = layer_and_rows()
    common, *clusters = ((low <= COUNTS) & (high > COUNTS) for low, high in ((55, 60), (40, 55), (0, 40)))
    odds = (hidden @ layer.weight.T + layer.bias).double().exp()
    of_clusters = (hidden @ layer.clusters.weight.T).exp() * torch.stack(
        [layer.bias[one].exp().sum() for one in clusters]
    )
    expected = odds.clone()
    for at, members in enumerate(clusters):
        expected[:, members] *= (of_clusters[:, at] / odds[:, members].sum(1))[:, None]
    expected /= (odds[:, common].sum(1) + of_clusters.sum(1))[:, None]
    torch.testing.assert_close(layer(hidden), expected.log().float())


@pytest.mark.parametrize("among", [COUNTS >= 0, COUNTS < 40, COUNTS >= 55], ids=["all", "rare", "common"])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_short_way_gives_the_same(among, bf16, monkeypatch):
    layer, hidden = layer_and_rows()
    targets = among.float().multinomial(300, replacement=True).masked_fill(torch.rand(300) < 0.1, -100)
    plain, inputs = TokenLosses.of(layer(hidden), targets), [hidden, *layer.parameters()]
    monkeypatch.setattr(AdaptiveSoftmax, "forward", None)
    monkeypatch.setattr("steadytrain.kernels.adaptive_softmax._LOGITS_AT_ONCE", 1000)
    with torch.autocast("cpu", enabled=bf16):
        fast = head_loss(layer, hidden, targets)
    assert (fast.predictions == plain.predictions).float().mean() >= (0.9 if bf16 else 1)
    found, expected = ([one.losses, *torch.autograd.grad(one.objective, inputs)] for one in (fast, plain))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= (0.03 if bf16 else 1e-5) * other.norm()


@pytest.mark.many_runs
def test_a_run_learns_resumes_and_serves_the_tools(monkeypatch):
    train(*RUN, SIGNALLER, "run_dir=run")
    assert values("run", "train/loss")[1] < values("run", "train/loss")[0]
    stop_and_resume(monkeypatch, 7, *RUN, SIGNALLER, like="run")
    scores = json.loads(command("evaluate", "run", "--pointer-lambda", "0", "--pointer-theta", "1").out)
    assert scores["val/loss"] == record("run")["best"]["value"] == pytest.approx(scores["val/pointer_loss"])
    assert len(command("generate", "run", "--length", "5").out.split()) >= 3


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["auto", "fsdp"])
def test_two_processes_follow_one(parallel):
    sizes = ("model=transformer", "model.width=16", "model.dropout=0", "model.adaptive_cutoffs=[20,100]")
    run = (*COMMON, *sizes, "data.paragraphs=100", "trainer.max_steps=8")
    train(*run, "run_dir=one")
    two_processes(*run, f"parallel={parallel}", "run_dir=two")
    assert values("two", "val/loss") == pytest.approx(values("one", "val/loss"), rel=1e-4)


@pytest.mark.parametrize("cutoffs", ["[]", "[0]", "[30,20]", "[100000]", "50"])
def test_bad_cutoffs_are_refused(cutoffs):
    assert "model.adaptive_cutoffs" in refused("train", *LANGUAGE, f"model.adaptive_cutoffs={cutoffs}")
