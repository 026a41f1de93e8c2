"""The wide LSTM against torch's own, in values and gradients."""

import sys

import pytest
import torch
from torch import nn

from helpers import LANGUAGE, SIGNALLER, stop_and_resume, train, values
from steadytrain.hardware.devices import has_fast_bfloat16
from steadytrain.kernels import lstm
from steadytrain.models import AWDLSTM


@pytest.fixture
def calls(monkeypatch):
    """Takes small layers for wide, on any processor. It lists the windows that the kernel has run."""
    monkeypatch.setattr(lstm, "_WIDE", 0)
    monkeypatch.setattr(lstm, "prefers_onednn", lambda *_: True)
    monkeypatch.setattr(sys.modules["steadytrain.kernels.linear"], "_WORTHWHILE", 0)
    found, apply = [], lstm._Window.apply
    monkeypatch.setattr(lstm._Window, "apply", lambda *tensors: found.append(1) or apply(*tensors))
    return found


def two_windows(bf16):
    """With every kind of dropout, and the state carried from one to the other."""
    torch.manual_seed(0)
    model, state, results = AWDLSTM(50, embedding_size=12, hidden_size=21, layers=3), None, []
    nn.init.normal_(model.embedding.weight)
    for length in (13, 9):
        with torch.autocast("cpu", enabled=bf16):
            hidden, state, _ = model.features(torch.randint(50, (5, length)), state)
        loss = (hidden * torch.randn(hidden.shape)).sum()
        weights = [model.embedding.weight, *model.lstms.parameters()]
        results += [hidden, *sum(state, ()), *torch.autograd.grad(loss, weights)]
    return results


@pytest.mark.parametrize("bf16", [False, True])
def test_it_gives_torchs_values_and_gradients(bf16, calls, monkeypatch):
    if bf16 and not has_fast_bfloat16():
        pytest.skip("this processor has no bfloat16")
    fast = two_windows(bf16)
    monkeypatch.setattr(lstm, "_WIDE", 2**40)
    plain = two_windows(bf16=False)
    assert len(calls) == 6
    for one, other in zip(fast, plain, strict=True):
        assert one.shape == other.shape
        assert (one - other).norm() <= (0.03 if bf16 else 1e-5) * other.norm()


def test_it_leaves_any_other_layer_to_torch(calls):
    inputs, hooked = torch.zeros(8, 2, 4), nn.LSTM(4, 4)
    hooked.register_forward_hook(print)
    unusual = (
        {"num_layers": 2},
        {"bias": False},
        {"batch_first": True},
        {"bidirectional": True},
        {"proj_size": 2},
    )
    layers = [hooked, nn.LSTM(4, 4).double(), *(nn.LSTM(4, 4, **one) for one in unusual)]
    assert not any(lstm.is_worthwhile(layer, inputs, None) for layer in layers)
    for learnt in (False, True):
        state = torch.zeros(1, 2, 4, requires_grad=learnt), torch.zeros(1, 2, 4)
        assert lstm.is_worthwhile(nn.LSTM(4, 4), inputs, state) != learnt


@pytest.mark.many_runs
def test_a_run_with_it_resumes_exactly_and_follows_one_without(calls, monkeypatch):
    run = (*LANGUAGE, SIGNALLER, "optimizer.lr=1", "trainer.max_epochs=1")
    train(*run, "run_dir=straight")
    assert calls
    stop_and_resume(monkeypatch, 7, *run, like="straight")
    monkeypatch.setattr(lstm, "_WIDE", 2**40)
    train(*run, "run_dir=plain")
    assert values("straight", "train/loss_step") == pytest.approx(
        values("plain", "train/loss_step"), rel=1e-4
    )
