"""Calling the kernel of torch's fused Adam gives what its `step` gives, and gives way wherever `step` could differ."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import OWN, comparable, plain_batches, seeded, state, train
from steadytrain.engine.fused_adam import FusedAdam
from toys import Net


def build(kind, **settings):
    weights = [nn.Parameter(torch.ones(size, dtype=dtype)) for size, dtype in SHAPES]
    groups = [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.3, "betas": (0.5, 0.6)}]
    return weights, kind(groups, **{"lr": 0.1, "weight_decay": 0.2, "fused": True} | settings)


SHAPES = [((3, 5), torch.float32), (70, torch.float64), (9, torch.bfloat16), ((), torch.float32)]


def give_gradients(weights, step):
    """The second weight has none at first, and the last at times."""
    generator = torch.Generator().manual_seed(step)
    for at, weight in enumerate(weights):
        is_idle = (at == 1 and step < 3) or (at == 3 and step % 4 == 2)
        weight.grad = None if is_idle else torch.randn(weight.shape, generator=generator).to(weight.dtype)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    "settings", [{}, {"maximize": True}, {"lr": torch.tensor(0.07)}, {"eps": 0.1}], ids=str
)
def test_it_has_the_bits_of_step(kind, settings):
    (weights, optimizer), (plain_weights, plain) = build(kind, **settings), build(kind, **settings)
    fused, left_to_step = FusedAdam.of(optimizer), []
    for step in range(10):
        give_gradients(weights, step)
        give_gradients(plain_weights, step)
        optimizer.param_groups[1]["lr"] = plain.param_groups[1]["lr"] = 1 / (1 + step)
        plain.step()
        if not fused.step():
            optimizer.step()
            left_to_step.append(step)
    assert left_to_step == [0, 3]
    assert comparable([weights, optimizer.state_dict()]) == comparable([plain_weights, plain.state_dict()])


def test_it_gives_way(monkeypatch):
    def takes_over(kind=torch.optim.AdamW, prepare=lambda optimizer: None, **settings):
        weights, optimizer = build(kind, **settings)
        give_gradients(weights, 3)
        optimizer.step()
        fused = FusedAdam.of(optimizer)
        prepare(optimizer)
        return bool(fused and fused.step())

    assert takes_over()
    assert not takes_over(type("Mine", (torch.optim.AdamW,), {}))
    assert not takes_over(amsgrad=True)
    assert not takes_over(fused=False)
    assert not takes_over(prepare=lambda optimizer: optimizer.register_step_post_hook(print))
    assert not takes_over(prepare=torch.optim.lr_scheduler.ConstantLR)  # which wraps `step`
    with torch.profiler.profile():
        assert not takes_over()
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    assert not takes_over()


def test_a_run_has_a_plain_loops_bits():
    train(*OWN, "model._target_=toys.Net", "trainer.clip_norm=null", "trainer.max_epochs=3", "run_dir=run")
    model = seeded(Net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
    for _, inputs, labels in plain_batches():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert comparable(state("run")["shared"]["model"]) == comparable(model.state_dict())
