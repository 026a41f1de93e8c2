"""Kinds of model and loss from many fields. Each has `loss(x, y)`, which gives a sum and a count."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from steadytrain.contracts import Mean, Output, Task


class OwnLoss(Task):
    def step(self, model, batch):
        total, count = model.loss(*batch)
        return Mean(total / count, count) if hasattr(model, "mixes_samples") else Output(total, count)


def summed(logits, y):
    return F.cross_entropy(logits, y, reduction="sum"), len(y)


class Classifier(nn.Sequential):
    def loss(self, x, y):
        return summed(self(x), y)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 4), nn.Linear(2, 4)

    def loss(self, x, y):
        mean, log_variance = self.encode(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (self.decode(code) - x).square().sum(1) + divergence, len(x)


class Contrastive(nn.Module):
    mixes_samples = True

    def __init__(self):
        super().__init__()
        self.project, self.log_scale = nn.Linear(4, 4), nn.Parameter(torch.zeros(()))

    def loss(self, x, y):
        one, other = (F.normalize(self.project(x + 0.1 * torch.randn_like(x))) for _ in range(2))
        return summed(one @ other.T * self.log_scale.exp(), torch.arange(len(x)))


class MomentumQueue(nn.Module):
    """As MoCo: `forward` moves a frozen copy, and a queue that `state_dict` leaves out."""

    mixes_samples = True

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("queue", torch.empty(0, 4), persistent=False)

    def loss(self, x, y):
        keys = torch.cat([F.normalize(self.key(x)), self.queue])
        if self.training:
            self.key.weight.data = self.key.weight.lerp(self.query.weight.detach(), 0.1)
            self.queue = keys[:40].detach()
        return summed(F.normalize(self.query(x)) @ keys.T, torch.arange(len(x)))


class SpectralNorm(Classifier):
    def __init__(self):
        first, second = (
            nn.utils.spectral_norm(nn.Linear(4, 8)),
            parametrizations.spectral_norm(nn.Linear(8, 3)),
        )
        super().__init__(first, nn.ReLU(), second)


class Pruned(Classifier):
    def __init__(self):
        first = prune.l1_unstructured(nn.Linear(4, 8), "weight", 0.5)
        super().__init__(first, nn.Tanh(), parametrizations.weight_norm(nn.Linear(8, 3)))


class SparseEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 3, sparse=True, max_norm=1.0)

    def loss(self, x, y):
        return summed(self.table((5 * x + 25).long().clamp(0, 49)).sum(1), y)


class Experts(nn.Module):
    """Each step leaves some experts without a gradient."""

    mixes_samples = True

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 12), nn.ModuleList(nn.Linear(4, 3) for _ in range(12))

    def loss(self, x, y):
        shares = self.router(x).softmax(1)
        gate, chosen = shares.max(1)
        logits = x.new_zeros(len(x), 3)
        for index in chosen.unique().tolist():
            logits[chosen == index] = self.experts[index](x[chosen == index])
        return summed(logits * gate[:, None], y)[0] + shares.mean(0).square().sum() * len(x), len(x)


class Graph(nn.Module):
    """The batch is one sparse graph, of which only some nodes are labelled."""

    mixes_samples = True

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def loss(self, x, y):
        edges, labelled = (torch.cdist(x, x) < 2).float().to_sparse(), x[:, 0] > 0
        logits = torch.sparse.mm(edges, self.layer(x))
        return F.cross_entropy(logits[labelled], y[labelled], reduction="sum"), labelled.sum()


class ActNorm(nn.Module):
    """It takes its first weights from the first batch."""

    def __init__(self):
        super().__init__()
        self.shift, self.head = nn.Parameter(torch.zeros(4)), nn.Linear(4, 3)
        self.register_buffer("begun", torch.tensor(False))

    def loss(self, x, y):
        if not self.begun:
            self.shift.data, self.begun = -x.mean(0), torch.tensor(True)
        return summed(self.head(x + self.shift), y)


class Quantised(Classifier):
    """The observer's buffers get their shapes in the first pass."""

    def __init__(self):
        from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

        observer = MovingAveragePerChannelMinMaxObserver
        quantise = FakeQuantize(
            observer, -128, 127, dtype=torch.qint8, qscheme=torch.per_channel_symmetric, ch_axis=1
        )
        super().__init__(nn.Linear(4, 8), quantise, nn.Linear(8, 3))

    def train(self, mode=True):
        self[1].enable_observer(mode)
        return super().train(mode)


class CTC(nn.Module):
    def __init__(self):
        super().__init__()
        self.recur, self.head = nn.GRU(1, 8), nn.Linear(8, 4)

    def loss(self, x, y):
        lengths = 2 + y
        packed = nn.utils.rnn.pack_padded_sequence(x.T[..., None], lengths, enforce_sorted=False)
        hidden = nn.utils.rnn.pad_packed_sequence(self.recur(packed)[0])[0]
        scores = self.head(hidden).log_softmax(2)
        return F.ctc_loss(scores, 1 + y[:, None], lengths, torch.ones_like(y), reduction="none"), len(y)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(3, dtype=torch.cfloat))

    def loss(self, x, y):
        return summed(torch.fft.irfft(torch.fft.rfft(x) * self.filter)[:, :3], y)


class Physics(nn.Module):
    """Its loss holds a derivative of the output."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    @torch.enable_grad()
    def loss(self, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.field(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().sum(1), len(x)


class Mixup(Classifier):
    def __init__(self):
        super().__init__(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def loss(self, x, y):
        share, order = np.random.beta(1, 1) if self.training else 1.0, torch.randperm(len(x))
        logits = self(share * x + (1 - share) * x[order])
        return share * summed(logits, y)[0] + (1 - share) * summed(logits, y[order])[0], len(x)


KINDS = (
    VAE,
    Contrastive,
    MomentumQueue,
    SpectralNorm,
    Pruned,
    SparseEmbeddings,
    Experts,
    Graph,
    ActNorm,
    Quantised,
    CTC,
    Fourier,
    Physics,
    Mixup,
)
