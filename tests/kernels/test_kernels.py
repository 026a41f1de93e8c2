"""Each fast path against torch's plain form, in value and gradient."""

import sys

import pytest
import torch
import torch.nn.functional as F

from steadytrain.kernels import attention, dropout, linear, output_loss


@pytest.fixture(params=[{"AuthenticAMD", "avx512f"}, set()], ids=["onednn", "default"], autouse=True)
def _either_product(request, monkeypatch):
    monkeypatch.setattr(
        sys.modules["steadytrain.kernels.linear"], "processor_flags", lambda: frozenset(request.param)
    )
    torch.manual_seed(0)


def assert_alike(fast, plain, inputs, tolerance=1e-4):
    weights = torch.randn_like(plain)
    found = [fast.float(), *torch.autograd.grad((fast * weights).sum(), inputs)]
    expected = [plain, *torch.autograd.grad((plain * weights).sum(), inputs)]
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def leaves(*shapes):
    return [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(("inputs", "outputs"), [(96, 400), (400, 96)])
@pytest.mark.parametrize("bf16", [False, True])
def test_linear(inputs, outputs, bf16):
    arguments = leaves((7, 31, inputs), (outputs, inputs), (outputs,))
    with torch.autocast("cpu", enabled=bf16):
        fast = linear(*arguments)
    assert_alike(fast, F.linear(*arguments), arguments, 0.02 if bf16 else 1e-5)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_output_loss(smoothing, bf16, biased, monkeypatch):
    monkeypatch.setattr(sys.modules["steadytrain.kernels.output_loss"], "_CHUNK_LOGITS", 100_000)
    arguments = leaves((803, 32), (700, 32), (700,))[: 2 + biased]
    targets = torch.randint(700, (803,)).masked_fill(torch.rand(803) < 0.1, -100)
    with torch.autocast("cpu", enabled=bf16):
        fast = output_loss(*arguments, *[None][biased:], targets, smoothing)
    logits = F.linear(*arguments)
    torch.testing.assert_close(
        fast.losses, F.cross_entropy(logits, targets, reduction="none"), atol=0.05 if bf16 else 1e-5, rtol=0
    )
    assert (fast.predictions == logits.argmax(1)).float().mean() >= (0.9 if bf16 else 1)
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    assert_alike(fast.objective, plain, arguments, 0.02 if bf16 else 1e-5)


def test_output_loss_of_a_hopeless_target_is_finite_and_of_nan_is_nan():
    weight, targets = torch.tensor([[1000.0], [-1000.0]]), torch.tensor([1, 1])
    losses = output_loss(torch.tensor([[1.0], [torch.nan]]), weight, None, targets).losses
    assert losses[0] == 2000
    assert losses[1].isnan()


@pytest.mark.parametrize("length", [13, 32, 130])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_attention(length, causal, bf16):
    arguments = leaves(*[(3, 2, length, 8)] * 3)
    mask = None if causal else (torch.arange(length) < torch.tensor([[length], [5], [1]]))[:, None, None]
    with torch.autocast("cpu", enabled=bf16):
        fast = attention(*(part.bfloat16() if bf16 else part for part in arguments), mask, causal)
    assert_alike(
        fast,
        F.scaled_dot_product_attention(*arguments, mask, is_causal=causal),
        arguments,
        0.03 if bf16 else 1e-4,
    )


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_dropout(rate):
    values = torch.ones(100_000, 4, requires_grad=True)
    dropped = dropout(values, rate)
    # By column: each takes its bits from another part of a 64-bit draw.
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(dropped.sum(), values)[0], dropped)
