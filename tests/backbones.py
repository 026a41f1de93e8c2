"""Models with a large part that no gradient moves."""

import torch
from torch import nn

from steadytrain.contracts import Policy


class Adapted(nn.Module):
    """1 MB of frozen weights, two of them tied and two merely equal, and constant buffers."""

    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 512))
        self.body[3].weight = self.body[2].weight
        self.body[3].bias.data.copy_(self.body[2].bias)
        self.body.requires_grad_(False)
        self.register_buffer("table", torch.randn(64, 512))
        self.register_buffer("cache", torch.randn(64, 512), persistent=False)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(512, classes)

    def forward(self, x):
        return self.head(self.drop(self.body(x) + 0.1 * (self.table[0] + self.cache[0])))


class Thawing(Adapted):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(True)


class Queued(Adapted):
    """Its large buffer begins to move only after some steps."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps += 1
            if self.steps >= 3:
                self.table[1] += x.mean()
        return super().forward(x)


class Codebook(Adapted):
    def forward(self, x):
        if self.training:
            self.body[0].weight.data.add_(0.01)
        return super().forward(x)


class Teacher(Policy):
    """Moves a frozen weight behind autograd's back, from the third step on."""

    def __init__(self, model):
        self.weight = model.body[2].weight

    def step_finished(self, event):
        if event.step >= 3:
            self.weight.data.mul_(0.99)
