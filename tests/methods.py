"""Training methods as a user would write them, and the overrides that run each."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

from helpers import POINTS
from steadytrain.contracts import Output, Task, Update

_BASE = (*(one for one in POINTS if not one.startswith(("model.", "optimizer="))), "model=custom")
_ORDERED = (*_BASE, "data.shuffle=false", "trainer.max_epochs=3")
PLAIN = (*_ORDERED, "model._target_=methods.Tuned", "optimizer=sgd")
GAN = (
    *_ORDERED,
    "model._target_=methods.Pair",
    "task=custom",
    "task._target_=methods.Adversarial",
    "update=alternating",
    "optimizer=adam",
    "trainer.clip_norm=null",
    "+optimizers.critic={match:critic.*,clip_norm:0.2,optimizer:{_target_:torch.optim.SGD,lr:0.1,momentum:0.5}}",
    "+optimizers.critic.scheduler={_target_:steadytrain.optim.Step,step_size:1,gamma:0.5}",
)
SAM = (*PLAIN, "update=sam", "update.rho=0.3", "optimizer.momentum=0.5", "trainer.clip_norm=0.8")
LBFGS = (
    *_ORDERED,
    "model._target_=methods.Tuned",
    "+model.double=true",
    "task.label_smoothing=0.1",  # so that the objective is not the reported loss
    "update=closure",
    "optimizer=custom",
    "optimizer._target_=torch.optim.LBFGS",
    "+optimizer={max_iter:3,history_size:4,line_search_fn:strong_wolfe}",
)
FINE_TUNING = (
    *_ORDERED,
    "model._target_=methods.Tuned",
    "optimizer=adamw",
    "optimizer.lr=0.02",
    "optimizer.weight_decay=0.1",
    "+param_groups.backbone={match:backbone.*,lr_scale:0.1}",
    "+param_groups.no_decay={match:*.bias,weight_decay:0.0}",
    "+policy=freeze",
    "policy.freeze.match=backbone.*",
    "policy.freeze.until_epoch=1",
)
METHODS = {"gan": GAN, "sam": SAM, "lbfgs": LBFGS, "fine_tuning": FINE_TUNING}


class Tuned(nn.Module):
    """`noisy` adds what two processes would not do as one: batch statistics and dropout."""

    def __init__(self, noisy=False, double=False, frozen=False):
        super().__init__()
        extras = (nn.BatchNorm1d(8), nn.Dropout(0.2)) if noisy else ()
        blocks = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *extras), nn.Linear(8, 8)]
        self.backbone, self.head = nn.ModuleList(blocks), nn.Linear(8, 3)
        self.to(torch.float64 if double else torch.float32)
        self.backbone.requires_grad_(not frozen)
        self.is_double = double

    def forward(self, x):
        return self.head(self.backbone[1](self.backbone[0](x.double() if self.is_double else x)).tanh())


class Pair(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 1)])
        self.noisy = noisy

    def fake(self, x):
        return self.generator(torch.randn_like(x) if self.noisy else (50 * x).sin())

    def score(self, x):
        return self.critic[1](self.critic[0](x).tanh()).squeeze(1)


class Adversarial(Task):
    """With a gradient penalty. At a sample far from the rest, one of its losses is multiplied by `poison_by`."""

    def __init__(self, poison_by=1.0, poisoned="critic", penalised=True):
        self.penalised = penalised
        self.poison_by, self.poisoned = float(poison_by), poisoned

    def _weights(self, batch, loss):
        marked = (batch[0].abs().amax(1) > 20) & (self.poisoned == loss)
        return torch.where(marked, self.poison_by, 1.0)

    def critic_loss(self, model, batch):
        real = batch[0].clone().requires_grad_()
        scores = model.score(real)
        slope = torch.autograd.grad(scores.sum(), real, create_graph=True)[0] if self.penalised else 0 * real
        penalty = 0.1 * slope.square().sum(1)
        losses = F.softplus(-scores) + F.softplus(model.score(model.fake(batch[0]))) + penalty
        return Output(losses * self._weights(batch, "critic"), len(real), parts={"penalty": penalty.sum()})

    def step(self, model, batch):
        losses = F.softplus(-model.score(model.fake(batch[0])))
        return Output(losses * self._weights(batch, "main"), len(losses))


class Surgery(Update):
    """It holds gradients across a second pass, writes to the weights, and has state."""

    def __init__(self, share=0.5):
        self.share, self.calls = share, 0

    def __call__(self, step):
        self.calls += 1
        step.gradients()
        first = [weight.grad for weight in step.parameters()]
        step.gradients(lambda model, batch: Output(model(batch[0]).square().sum(1), len(batch[0])))
        for weight, grad in zip(step.parameters(), first, strict=True):
            weight.grad.mul_(self.share / self.calls).add_(grad)
        step.apply()
        with torch.no_grad():
            for weight in step.parameters():
                weight.mul_(0.99)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Simultaneous(Update):
    """The generator's loss goes through the critic, whose gradients are already waiting."""

    def __call__(self, step):
        step.gradients(step.task.critic_loss, of="critic")
        step.gradients()
        step.apply("critic")
        step.apply()


class Retrying(Simultaneous):
    def __call__(self, step):
        with suppress(ZeroDivisionError):
            step.gradients(lambda model, batch: 1 / 0, of="critic")
        super().__call__(step)


class Twice(Update):
    def __call__(self, step):
        first, second = step.gradients(), step.gradients()
        step.apply()
        return {"first": first.loss, "second": second.loss}


class Mistaken(Update):
    def __init__(self, mistake):
        self.mistake = mistake

    def __call__(self, step):
        if self.mistake == "apply first":
            step.apply()
        elif self.mistake == "unknown name":
            step.gradients(of="critics")
        elif self.mistake == "name as loss":
            step.gradients("main")
        elif self.mistake == "returns a tensor":
            return step.gradients().outputs[0].loss
        elif self.mistake == "own noise":
            step.gradients()
            step.parameters()[0].grad += torch.randn(8, 4)
            step.apply()
        elif self.mistake == "float loss":
            step.gradients(lambda model, batch: model(batch[0]).mean().item())
        return None


class Misnamed(Update):
    def step(self, step):
        step.gradients()


class Forgetful(Mistaken):
    def state_dict(self):
        return {"mistake": self.mistake}


class Counting(Update):
    calls = 0

    def __call__(self, step):
        super().__call__(step)
        self.calls += 1
        return {"calls": self.calls}


class SignSGD(torch.optim.Optimizer):
    """As another package might have it: its own default rate, and its own word for the parameters."""

    def __init__(self, weights, lr=0.125):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad.sign()
