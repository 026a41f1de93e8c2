"""A small project with many edits, of which the environment's EDIT chooses any, separated by commas."""

import math
import os
import signal

import torch
import torch.nn.functional as F
from torch import nn

from steadytrain.contracts import Policy, Task, Text

RUN = (
    *(
        "data=dataset",
        "+data.train={_target_:edited.Rows,size:96}",
        "+data.valid={_target_:edited.Rows,size:20}",
    ),
    *("data.batch_size=16", "data.shuffle=false", "model=custom", "model._target_=edited.Net"),
    *("task=custom", "task._target_=edited.Loss", "optimizer=custom", "optimizer._target_=edited.Adam"),
    *(
        "optimizer.lr=0.01",
        "trainer.max_epochs=2",
        "trainer.log_every=4",
        "trainer.device=cpu",
        "policy.memory=null",
    ),
)


def has(edit):
    return edit in os.environ.get("EDIT", "").split(",")


class Rows(torch.utils.data.Dataset):
    def __init__(self, size):
        self.rows = torch.rand(size, 3, 4, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * (1 / 3) if has("data rounds") else self.rows[index] / 3
        row = row * 2 if has("doubled") else row
        return row * (math.nan if has("poison") and index == 40 else 1) * (
            1.1 if has("sample") and index == 37 else 1
        ), index % 3


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient / 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        parts = [nn.Linear(8, 8) for _ in range(3)]
        if has("fused"):
            with torch.random.fork_rng():
                self.qkv = nn.Linear(8, 24)
            self.qkv.load_state_dict(
                {key: torch.cat([part.state_dict()[key] for part in parts]) for key in ("weight", "bias")}
            )
        else:
            self.q, self.k, self.v = parts

    def forward(self, x, mask=1):
        x = Halved.apply(x) if has("backward") else x
        q, k, v = self.qkv(x).chunk(3, -1) if has("fused") else (self.q(x), self.k(x), self.v(x))
        if has("kernel"):
            return F.scaled_dot_product_attention(q, k, v)
        return (q @ k.mT / math.sqrt(8)).softmax(-1) * mask @ v


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.norm = nn.LayerNorm(8, eps=1e-6 if has("eps") else 1e-5)
        self.name = "mixer" if has("renamed") else "attention"
        setattr(self, self.name, nn.Sequential(Attention()) if has("renamed") else Attention())
        self.added = nn.Tanh() if has("added") else None
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(8, 3)
        if has("init"):
            self.head.bias.data.zero_()
        if has("draws at init"):
            torch.rand(1)
        self.steps = 0
        self.register_buffer("seen", torch.zeros(4))
        if has("counter"):
            self.register_buffer("counter", torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        assert x.dtype == torch.float32 or not has("float32 only")
        if self.training:
            self.seen += x.mean((0, 1)) * (1.01 if has("late buffer") and self.steps >= 8 else 1)
            if has("counter"):
                self.counter += 1
        x = x / x.std() if has("normalised") else x
        x = x.bfloat16().to(x.dtype) if has("eval in 16 bits") and not self.training else x
        x = self.norm(self.first(x.half().to(x.dtype) if has("16 bits") else x))
        x = x + getattr(self, self.name)(x, *[x.new_ones(3, 3).tril()] * has("mask"))
        x = self.drop(self.added(x) if self.added else x).relu()
        if has("draws"):
            torch.rand(1)
        x = (
            x
            * (1.001 if has("later") and self.steps >= 9 else 1)
            * (1.1 if has("eval") and not self.training else 1)
        )
        return (
            self.head(x.mean(1))
            * (1.00001 if has("faint") else 1)
            * (1.0002 if has("faint eval") and not self.training else 1)
        )


class Loss(Task):
    def step(self, model, batch):
        with torch.autocast("cpu", enabled=has("late autocast") and model.steps >= 4):
            logits = model(batch[0])
        loss = F.cross_entropy(logits, batch[1], label_smoothing=1e-3 if has("smoothing") else 0)
        # A term whose value is tiny beside its gradient
        return loss + (logits - logits.detach()).mean() + 1e-5 if has("steep") else loss


class Adam(torch.optim.AdamW):
    def __init__(self, params, lr):
        betas = 0.9, 0.99 if has("beta") else 0.999
        super().__init__(params, lr * (1.0001 if has("rate") else 1), betas, fused=has("fused adam"))

    def step(self):
        for weight in self.param_groups[0]["params"] if has("gradients in 16 bits") else ():
            weight.grad.copy_(weight.grad.bfloat16())
        super().step()


# Policies that someone thinks of later


class Total(Policy):
    total = 0.0

    def step_finished(self, event):
        self.total += event.loss
        return {"total": self.total, "note": Text(f"step {event.step}")}


class Meddler(Policy):
    def step_finished(self, event):
        return {"drawn": torch.rand(()).item() if event.step > 6 else 0.0}


class Interrupter(Policy):
    def step_finished(self, event):
        if event.step == 8:
            signal.raise_signal(signal.SIGTERM)
        return {"loss": event.loss}
