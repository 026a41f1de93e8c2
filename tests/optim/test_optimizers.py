import copy

import pytest
import torch

import toys
from helpers import LANGUAGE, POINTS, state, train, values
from steadytrain import optim
from steadytrain.optim.muon import orthogonalise


def descend(model, optimizer, seed):
    optimizer.zero_grad()
    model(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_decay": 0.1}, {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5, "nesterov": True}],
)
def test_sgd_equals_torchs(settings):
    ours = toys.Net()
    theirs = copy.deepcopy(ours)
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), lr=0.1, **settings)
        for seed in range(5):
            descend(model, optimizer, seed)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("losses", "n", "reference", "window"),
    [
        ([5, 4, 3, 2.9, 2.8, 3.5, 2.7, 2.6], 2, 5, None),
        ([5, 4, 3, 3.1, 3.2, 2.9, 2.8], 2, None, 4),
        ([5, 4, 4, 4, 4, 4, 6], 5, 6, None),
        ([5, 6, 6, 6, 6, 6, 4, 3, 2], 5, None, 5),
    ],
)
def test_the_trigger_rules(losses, n, reference, window):
    for rule, fires in (("reference", reference), ("window", window)):
        optimizer = optim.NTASGD(toys.Net().parameters(), lr=1, n=n, rule=rule)
        flags = [optimizer.epoch_finished({"val/loss": loss})["optimizer/averaging"] for loss in losses]
        assert flags == [fires is not None and index >= fires for index in range(len(losses))]


def test_ntasgd_averages_every_iterate_since_the_trigger_and_trains_on_from_the_raw_weights():
    model = toys.Net()
    plain = copy.deepcopy(model)
    optimizer, sgd, iterates = (
        optim.NTASGD(model.parameters(), lr=0.1, n=1),
        torch.optim.SGD(plain.parameters(), lr=0.1),
        [],
    )
    for seed, loss in enumerate([3, 2, 4, 1, 0.5, 0.2, 0.1]):
        descend(model, optimizer, seed)
        descend(plain, sgd, seed)
        iterates.append(copy.deepcopy(plain.state_dict()))
        assert bool(optimizer.averages()) == (seed > 2)
        optimizer.epoch_finished({"val/loss": loss})
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for name, weight in model.named_parameters():
        mean = torch.stack([iterate[name] for iterate in iterates[3:]]).mean(0)
        torch.testing.assert_close(optimizer.averages().get(weight, weight), mean)


@pytest.mark.parametrize(
    "averager",
    [("optimizer=asgd",), ("+policy=ema", "policy.ema.decay=0.5", "policy.ema.warmup=false")],
    ids=["asgd", "ema"],
)
def test_validation_scores_the_average(averager):
    base = [one for one in POINTS if not one.startswith("model.")]
    train(
        *base,
        "model=custom",
        "model._target_=toys.Slope",
        "task._target_=toys.SlopeTask",
        "task=language",
        *averager,
        "optimizer.lr=1",
        "trainer.clip_norm=null",
        "trainer.max_epochs=1",
        "run_dir=run",
    )
    # The iterates are -1 to -6.
    expected = -3.5 if len(averager) == 1 else -5 - 0.5**5
    assert values("run", "val/loss") == [pytest.approx(expected)]
    assert state("run")["shared"]["model"]["weight"].item() == pytest.approx(-6)


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_orthogonalise_keeps_directions_and_evens_out_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    rotated = left.mT @ orthogonalise(matrices, 5) @ right.mT
    assert (rotated - torch.eye(16)).abs().max() < 0.35


def test_muon_follows_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = toys.Net()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    matrices = [theirs.first.weight, theirs.second.weight]
    rest = [weight for weight in theirs.parameters() if all(weight is not matrix for matrix in matrices)]
    references = [
        torch.optim.Muon(matrices, lr=0.01, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1),
    ]
    optimizer = optim.Muon(ours, lr=0.01, weight_decay=0.1)
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one) if one.requires_grad else None
        for each in (optimizer, *references):
            each.step()
    for name, weight in theirs.state_dict().items():
        assert (ours.state_dict()[name] - weight).norm() <= 0.06 * (weight - start[name]).norm()


@pytest.mark.learning
@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "asgd", "ntasgd", "muon"])
def test_each_optimizer_trains_as_configured(name):
    train(
        "data=spirals", f"optimizer={name}", "trainer.max_epochs=6", "policy.memory=null", "run_dir=spirals"
    )
    train(*LANGUAGE, f"optimizer={name}", "model.unigram_bias=false", "run_dir=text")
    assert values("spirals", "val/accuracy")[-1] > 0.8
    assert values("text", "train/loss")[-1] < values("text", "train/loss_step")[0] - 0.4


def test_step_hooks_still_run():
    model, calls = toys.Net(), []
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments[0]))
    descend(model, optimizer, 0)
    assert calls == [optimizer]
