"""Users' code that keeps state in plain attributes, and saves none of it itself."""

import collections
import copy
import dataclasses
import enum
import itertools
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import IterableDataset

from steadytrain.contracts import Mean, Output, Policy, Task
from toys import Points

Remembered = collections.namedtuple("Remembered", "logits step")
Phase = enum.Enum("Phase", "EARLY LATE")


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


class Keeper(Task):
    """Each habit gives a factor on the loss that follows from all the earlier steps."""

    def __init__(self, habit):
        self.habit, self.lock = habit, threading.Lock()
        self.count, self.mean, self.array = 0, torch.zeros(()), np.zeros(2)
        self.nested = {"meters": [Meter()], "space": SimpleNamespace(seen=set())}
        self.generators = np.random.default_rng(1), random.Random(2), torch.Generator().manual_seed(3)
        self.replay, self.phase, self.norm = (
            collections.deque(maxlen=3),
            Phase.EARLY,
            nn.BatchNorm1d(3, affine=False),
        )
        self.cycle = itertools.cycle([0.5, 1.5])

    def step(self, model, batch):
        logits = model(batch[0])
        factor = (
            getattr(self, f"by_{self.habit}")(model, logits.detach())
            if model.training
            else 1 + self.count / 9
        )
        return factor * F.cross_entropy(logits, batch[1])

    def by_counter(self, model, logits):
        self.count += 1
        return min(1, self.count / 10)

    def by_tensor(self, model, logits):
        self.mean.data.lerp_(logits.std(), 0.3)
        return self.mean.item()

    def by_array(self, model, logits):
        self.array += 0.1
        return float(self.array[1])

    def by_nested(self, model, logits):
        self.nested["meters"][0].total += 0.05
        self.nested["space"].seen.add(len(self.nested["space"].seen))
        return self.nested["meters"][0].total + 1 / len(self.nested["space"].seen)

    def by_generators(self, model, logits):
        self.late = getattr(self, "late", None) or np.random.RandomState(4)
        first, second, third = self.generators
        return first.random() + second.random() + torch.rand((), generator=third).item() + self.late.rand()

    def by_objects(self, model, logits):
        self.replay.append(Remembered(logits, self.replay[-1].step + 1 if self.replay else 0))
        self.phase = Phase.LATE if self.replay[0].step == 1 else self.phase
        return self.replay[0].logits.std().item() * (0.5 if self.phase is Phase.LATE else 1)

    def by_modules(self, model, logits):
        self.teacher = getattr(self, "teacher", None) or copy.deepcopy(model).requires_grad_(False)
        for own, theirs in zip(self.teacher.parameters(), model.parameters(), strict=True):
            own.lerp_(theirs.detach(), 0.2)
        self.norm(logits)
        return (self.norm.running_var.mean() + next(self.teacher.parameters()).abs().mean()).item()

    def by_parameter(self, model, logits):
        model.weight.age = getattr(model.weight, "age", 1.0) * 0.95
        return model.weight.age

    def by_iterator(self, model, logits):
        return next(self.cycle)


HABITS = ("counter", "tensor", "array", "nested", "generators", "objects", "modules", "parameter")


class Forgiven(Keeper):
    untracked = ("cycle",)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.centre = None

    def forward(self, x):
        if self.training:
            self.centre = x.mean(0) if self.centre is None else self.centre.lerp(x.mean(0), 0.3)
        return super().forward(x if self.centre is None else x - self.centre)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Centred()])

    def forward(self, x):
        return self.blocks[0](x)


class Memoising(nn.Linear):
    """One dict is a cache. The other holds what each sample was last given, and is as large."""

    def __init__(self, remembers=False):
        super().__init__(4, 3)
        self.cache, self.last, self.remembers = {}, {}, remembers

    def forward(self, x):
        logits = super().forward(x)
        for key in x[:, 0].tolist():
            if key not in self.cache:
                self.cache[key] = torch.full((2**14,), key)
        if not (self.remembers and self.training):
            return logits
        before = sum(one[0] for one in self.last.values()) / 90
        self.last |= {
            key: one.detach().sum().repeat(2**12) for key, one in zip(x[:, 0].tolist(), logits, strict=True)
        }
        return logits * (1 + before)


class Anchored(nn.Linear):
    """It fills a dict once for each sample, but with what the weights of that time gave."""

    def __init__(self):
        super().__init__(4, 3)
        self.first = {}

    def forward(self, x):
        logits = super().forward(x)
        rows = zip(x[:, 0].tolist(), logits.detach(), strict=True)
        return logits + torch.stack([self.first.setdefault(key, one.repeat(2**10))[:3] for key, one in rows])


class Blending(Points):
    previous = None

    def __getitem__(self, index):
        other, self.previous = self.previous or 0, index
        return self.points[index] + self.points[other] / 2, self.labels[index]


class Lookahead(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside it."""

    def __init__(self, params, lr):
        self.inner = torch.optim.SGD(params, lr, momentum=0.9)
        super().__init__(self.inner.param_groups, {"lr": lr})
        self.param_groups, self.steps = self.inner.param_groups, 0
        self.slow = [one.detach().clone() for one in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in (
            zip(self.slow, self.param_groups[0]["params"], strict=True) if self.steps % 5 == 0 else ()
        ):
            fast.copy_(slow.lerp_(fast, 0.5))


class Delegating(Lookahead):
    """It keeps the slow weights in a `state` that its state_dict leaves out."""

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for fast in self.param_groups[0]["params"]:
            fast.copy_(self.state[fast].setdefault("slow", fast.clone()).lerp_(fast, 0.5))


class WarmedUp(torch.optim.lr_scheduler.LRScheduler):
    """It hands over to another scheduler, and jitters that one's rate."""

    def __init__(self, optimizer):
        self.after, self.random = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), random.Random(0)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 2:
            self.after.step()
        return [rate * self.random.uniform(0.5, 1) for rate in self.after.get_last_lr()]


class Noisy(Points):
    level = 0.1

    def __init__(self, size, seed, counts=False):
        super().__init__(size, seed)
        self.random, self.cache, self.counts, self.reads = np.random.default_rng(seed), {}, counts, 0

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.points[index].repeat(2**12)
        self.reads += self.counts
        return self.cache[index][:4] + self.level * self.random.normal(), self.labels[index]


class Shuffling(IterableDataset):
    def __init__(self, size, seed):
        self.samples, self.random = list(Points(size, seed)), random.Random(seed)

    def __iter__(self):
        self.random.shuffle(self.samples)
        return iter(self.samples)


class Curriculum(Policy):
    """It sets itself up in `run_started`, and changes a dataset in mid-epoch."""

    def __init__(self, dataset):
        self.dataset = dataset

    def run_started(self, event):
        self.lock, self.losses = threading.Lock(), []

    def step_finished(self, event):
        self.losses.append(event.loss)
        if event.step == 3:
            self.dataset.level = 2.0
        return {"steps": len(self.losses)}


class Growing(nn.Module):
    """At its third and its ninth training pass, its habit changes what it is made of."""

    def __init__(self, habit):
        super().__init__()
        self.body, self.head, self.habit, self.passes = nn.Linear(4, 8), nn.Linear(8, 3), habit, 0
        self.blocks = nn.ModuleList()
        if habit == "unpruning":
            prune.l1_unstructured(self.body, "weight", 0.3)

    def forward(self, x):
        self.passes += self.training
        if self.training and self.passes in (3, 9):
            getattr(self, f"by_{self.habit}")(x)
        if self.training and hasattr(self, "shift"):
            self.shift.data.lerp_(x.mean(0), 0.3)
        hidden = self.body(x - getattr(self, "shift", 0)).tanh()
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)

    def by_buffer(self, x):
        self.register_buffer("shift", x.mean(0))

    def by_unsaved_buffer(self, x):
        self.register_buffer("shift", x.mean(0), persistent=False)

    def by_parameter(self, x):
        self.shift = nn.Parameter(x.mean(0), requires_grad=False)

    def by_layer(self, x):
        self.blocks.append(constant_layer(8, 8, x))

    def by_replacement(self, x):
        self.head = constant_layer(8, 3, x)

    def by_pruning(self, x):
        prune.l1_unstructured(self.body, "weight", 0.3)

    def by_unpruning(self, x):
        (prune.remove if self.passes == 3 else partial(prune.l1_unstructured, amount=0.5))(
            self.body, "weight"
        )


GROWTHS = ("buffer", "unsaved_buffer", "parameter", "layer", "replacement", "pruning", "unpruning")


class Early(Task):
    """Its metric is best at the first validation."""

    def step(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return Output(Mean(loss), metrics={"early": Mean(torch.tensor(1 / (1 + model.passes)))})


def constant_layer(inputs, outputs, x):
    layer = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.linspace(-1, 1, inputs * outputs).view(outputs, inputs).sin() * x.std())
    return layer
