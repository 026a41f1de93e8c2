"""One loss in each form that users write, and what goes with them."""

import torch
import torch.nn.functional as F
from torch import nn

from ordinary import WEIGHTS
from steadytrain.contracts import Mean, Output, Task
from toys import Points


class Masked(Points):
    def __init__(self, size, seed, share):
        super().__init__(size, seed)
        self.labels[torch.rand(size, generator=torch.Generator().manual_seed(seed)) < share] = -100


class Drifting(nn.Linear):
    """A plain attribute follows the training batches."""

    def __init__(self, pace=0.1):
        super().__init__(4, 3)
        self.pace, self.centre = pace, torch.zeros(4)

    def forward(self, x):
        if self.training:
            self.centre = self.centre.lerp(x.mean(0), self.pace)
        return super().forward(x - self.centre)


def each(logits, labels):
    """By hand, so that no call of torch's shows what it is."""
    return -logits.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)


def mean_by_hand(logits, labels):
    return each(logits, labels).mean()


def sum_by_hand(logits, labels):
    return each(logits, labels).sum()


def sum_by_torch(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def labelled_weighted(logits, labels):
    return F.cross_entropy(logits, labels, WEIGHTS)


def labelled_scaled(logits, labels):
    return 0.5 * F.nll_loss(logits.log_softmax(1), labels)


def labelled_mean(logits, labels):
    return Mean(each(logits, labels).sum() / (labels >= 0).sum(), over=(labels >= 0).sum())


def labelled_wrapped(logits, labels):
    return Output(Mean(labelled_weighted(logits, labels)))


def labelled_output(logits, labels):
    return Output(each(logits, labels), (labels >= 0).sum())


# By name, the scalar that a plain loop would have. A step without labels is left out for those that count them.
FORMS = {
    one.__name__: one for one in (mean_by_hand, sum_by_hand, sum_by_torch, labelled_weighted, labelled_scaled)
}
FORMS |= {"each": mean_by_hand, "labelled_mean": F.cross_entropy, "labelled_output": F.cross_entropy}
FORMS |= {"labelled_wrapped": labelled_weighted}


def two_counts(logits, labels):
    return {"labels": F.cross_entropy(logits, labels), "size": logits.square().mean()}


def warmth(calls):
    return min(1, calls / 7)


class Plain(Task):
    def __init__(self, form):
        self.loss = globals()[form]

    def step(self, model, batch):
        return self.loss(model(batch[0]), batch[1])


class Warming(Plain):
    calls = 0

    def step(self, model, batch):
        self.calls += model.training
        return self.loss(model(batch[0]) * warmth(self.calls), batch[1])


def flattened(samples):
    points, labels = torch.utils.data.default_collate(samples)
    return points.flatten(), labels


def time_first(samples):
    points, labels = torch.utils.data.default_collate(samples)
    return points.T, labels


class NearlyEven(Task):
    """A masked mean of terms that are much alike, as a fresh model's are."""

    def step(self, model, batch):
        return (1 + model(batch[0].T if batch[0].ndim == 2 else batch[0].view(-1, 4)) / 100)[
            batch[1] == 0
        ].mean()


class MeanAsSum(Task):
    def step(self, model, batch):
        return Output(F.cross_entropy(model(batch[0].view(-1, 4)), batch[1]), len(batch[1]))


class MacroF1:
    def __init__(self):
        self.reset()

    def update(self, logits, labels):
        self.confusion += (3 * labels + logits.argmax(1)).bincount(minlength=9).view(3, 3)

    def compute(self):
        return (2 * self.confusion.diag() / (self.confusion.sum(0) + self.confusion.sum(1))).mean()

    def reset(self):
        self.confusion = torch.zeros(3, 3)


class Scored(Task):
    def __init__(self, kind):
        self.f1 = MacroF1()
        if kind == "torchmetrics":
            from torchmetrics.classification import MulticlassF1Score

            self.f1 = MulticlassF1Score(3)

    def step(self, model, batch):
        logits = model(batch[0])
        self.f1.update(logits, batch[1])
        return Output(Mean(F.cross_entropy(logits, batch[1])), metrics={"f1": self.f1})
