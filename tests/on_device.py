"""Code as a user would write it for a GPU."""

import os
import warnings
from collections import UserDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from helpers import OWN
from steadytrain.contracts import Alarm, Output, Policy, Task, Update
from steadytrain.engine import Parallel
from steadytrain.errors import UsageError

ROLLING_BACK = (
    "+policy.alarm._target_=on_device.AlarmAtStep5",
    "policy.spike.action=rollback",
    "policy.spike.every=2",
    "policy.spike.lookback=1",
)
SHORT = ("trainer.steps_per_epoch=4", "trainer.max_epochs=2")
OWN_CODE = (
    *OWN,
    *SHORT,
    "data.collate=on_device.collate",
    "model._target_=on_device.Recurrent",
    "task=custom",
    "task._target_=on_device.Centred",
)
STATEFUL = ("+policy.sum._target_=on_device.WeightSum", "update._target_=on_device.Smoothed")


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


@dataclass(frozen=True, slots=True)
class Assorted:
    sequences: object
    fields: UserDict
    graph: Graph


def collate(samples):
    points, labels = torch.utils.data.default_collate(samples)
    fields = UserDict(labels=labels, weights=torch.ones(len(labels), dtype=torch.float64))
    return Assorted(pack_sequence(list(points[..., None])), fields, Graph(points))


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0, remembers=True):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, num_layers=2, dropout=dropout), nn.Linear(4, 3)
        self.level, self.remembers = None, remembers

    def forward(self, batch):
        self.lstm.flatten_parameters()
        hidden = self.lstm(batch.sequences)[1][0][-1] + batch.graph.nodes
        if self.training and self.remembers:
            self.level = hidden.detach().mean(0) + (0 if self.level is None else self.level / 2)
        return self.head(hidden - (0 if self.level is None else self.level / 10))

    def get_extra_state(self):
        return {"level": self.level}

    def set_extra_state(self, state):
        self.level = state["level"]


class Centred(Task):
    """One of its tensors is on the device from the start, one arrives there later, and one must stay on the host."""

    def __init__(self, remembers=True):
        self.remembers = remembers
        self.centre, self.last, self.generator = torch.zeros(3), None, torch.Generator().manual_seed(0)

    def to(self, device):
        self.centre = self.centre.to(device)

    def step(self, model, batch):
        logits = model(batch) - self.centre + (0 if self.last is None else self.last / 10)
        if model.training:
            mean = logits.detach().mean(0)
            self.centre = self.centre.lerp(mean, torch.rand((), generator=self.generator).item() / 10)
            self.last = mean if self.remembers else None
        losses = F.cross_entropy(logits, batch.fields["labels"], reduction="none") * batch.fields["weights"]
        return Output(losses, len(losses))

    def reset(self):
        self.last = None

    def state_dict(self):
        return {"centre": self.centre, "last": [self.last], "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.centre, (self.last,) = state["centre"], state["last"]
        self.generator.set_state(state["generator"])


class WeightSum(Policy):
    def __init__(self, model):
        self.weight, self.total = model.head.weight, None

    def step_finished(self, event):
        self.total = self.weight.detach() + (0 if self.total is None else self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class AlarmAtStep5(Policy):
    def step_started(self, event):
        return Alarm("asked") if event.step == 5 else None


class Smoothed(Update):
    previous = None

    def __call__(self, step):
        step.gradients()
        grad = step.model.head.bias.grad
        self.previous = grad.add_(0 if self.previous is None else self.previous / 2).clone()
        step.apply()

    def state_dict(self):
        return {"previous": self.previous}

    def load_state_dict(self, state):
        self.previous = state["previous"]


class Cumulative(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, points):
        return super().forward(points).cumsum(1)


class Pooling(nn.Linear):
    def __init__(self):
        super().__init__(4, 36)

    def forward(self, points):
        return F.adaptive_avg_pool2d(super().forward(points).view(-1, 1, 6, 6), (1, 3)).flatten(1)


class AlwaysDDP(Parallel):
    """A single process would otherwise go without."""

    def _wrap(self, module):
        return nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True
        )


class CudaWaits(Policy):
    """Logs how often torch has warned in a step that the host waits. It leaves warnings changed."""

    def step_started(self, event):
        self.waits = []
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *rest: self.waits.append("synchronizing CUDA" in str(message))
        torch.cuda.set_sync_debug_mode("warn")

    def step_finished(self, event):
        torch.cuda.set_sync_debug_mode("default")
        return {"time/waits": sum(self.waits)}


def unwelcome():
    if os.environ["RANK"] in os.environ["REFUSED_RANKS"]:
        raise UsageError("There is no room here.")
    return nn.Linear(4, 3)


class SeesTF32(Policy):
    def epoch_finished(self, event):
        return {"matmul": torch.backends.cuda.matmul.allow_tf32, "cudnn": torch.backends.cudnn.allow_tf32}
