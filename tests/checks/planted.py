"""Models, tasks and datasets with one bug each, and their healthy counterparts."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from steadytrain.contracts import Output, Task
from toys import Points


class Healthy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(F.dropout(self.norm(self.body(x)).tanh(), 0.1, self.training))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.features(x))

    def features(self, x):
        return self.body(x).tanh()


class PlainTask(Task):
    def step(self, model, batch):
        return Output(F.cross_entropy(model(batch[0]), batch[1], reduction="none"), len(batch[1]))


class WarmsUp(Plain):
    calls = 0

    def features(self, x):
        WarmsUp.calls += self.training
        return super().features(x) * (1 + self.calls / 100)


class WrongReshape(Plain):
    def features(self, x):
        return (self.body.weight @ x.T).reshape(len(x), -1) + self.body.bias


class SoftmaxOverBatch(Plain):
    def __init__(self):
        super().__init__()
        self.gate = nn.Softmax(dim=0)

    def features(self, x):
        return super().features(x) * (1 + self.gate(self.body(x)))


class SkipsLayer(Plain):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(8, 8)


class Detaches(Plain):
    def features(self, x):
        return super().features(x).detach()


class PlainList(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(8, 8)]

    def features(self, x):
        return self.blocks[0](super().features(x))


class IgnoresInput(Plain):
    def features(self, x):
        return super().features(torch.ones_like(x))


class WrongSign(PlainTask):
    def step(self, model, batch):
        output = super().step(model, batch)
        return Output(output.loss, output.count, objective=-output.loss.sum())


class LargeHead(Plain):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.head.weight, std=20)


class CountsBatches(PlainTask):
    def step(self, model, batch):
        return Output(super().step(model, batch).loss, 1)


class Squares(Task):
    def step(self, model, batch):
        return Output((model(batch[0]) - batch[0][:, :3]).square().sum(1), len(batch[0]))


class Causal(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.convolution = nn.Conv1d(8, 8, 3)

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)))

    def mix(self, hidden):
        return self.convolution(F.pad(hidden.mT, (2, 0))).mT


class PadsBothSides(Causal):
    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.convolution = nn.Conv1d(8, 8, 3, padding=1)

    def mix(self, hidden):
        return self.convolution(hidden.mT).mT


class Unmasked(Causal):
    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def mix(self, hidden):
        return super().mix(hidden + self.attention(hidden, hidden, hidden)[0])


class MasksOnlyInEval(Causal):
    def mix(self, hidden):
        attended = F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=not self.training)
        return super().mix(hidden + attended)


class Restless(Causal):
    """Healthy, but each pass in training mode changes its scale."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.register_buffer("scale", torch.ones(()))

    def mix(self, hidden):
        self.scale += 0.01 * self.training
        return super().mix(hidden) * self.scale.item()


class NextToken(Task):
    def step(self, model, batch):
        losses = F.cross_entropy(model(batch["input"]).mT, batch["target"], reduction="none")
        return Output(losses.sum(1), batch["count"])


class CountsRows(NextToken):
    seen: ClassVar = set()

    def step(self, model, batch):
        self.seen.add(len(batch["input"]))
        return super().step(model, batch)


class Borrows(Points):
    """Its last five samples are the training set's from 30 on."""

    def __init__(self, jitter=0.0):
        super().__init__(41, 1, jitter)
        train = Points(90, 0)
        self.points[-5:], self.labels[-5:] = train.points[30:35], train.labels[30:35]
