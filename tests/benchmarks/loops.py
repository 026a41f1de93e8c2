"""One small MLP under four training loops. Each returns microseconds per step, after a warm-up epoch."""

import logging
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

_NOISE = {"torch": lambda: torch.randn(32), "numpy": np.random.normal, "python": random.gauss}


class Samples(Dataset):
    """As a user would write it. `noise` names the generators from which each sample draws."""

    def __init__(self, steps=4000, noise=()):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(16 * steps, 32, generator=generator)
        self.targets = torch.randint(10, (16 * steps,), generator=generator)
        self.noise = noise

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        for source in self.noise:
            inputs = inputs + _NOISE[source]()
        return inputs, self.targets[index]


def _parts(steps, noise):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99), fused=True)
    return model, optimizer, DataLoader(Samples(steps, noise), batch_size=16, shuffle=True)


def _second_epoch(epoch, steps):
    epoch()
    started = time.perf_counter()
    epoch()
    return (time.perf_counter() - started) / steps * 1e6


def _loop(model, optimizer, batches, backward):
    def epoch():
        for inputs, targets in batches:
            optimizer.zero_grad()
            backward(F.cross_entropy(model(inputs), targets))
            optimizer.step()

    return _second_epoch(epoch, len(batches))


def bare(steps, noise=()):
    return _loop(*_parts(steps, noise), torch.Tensor.backward)


def accelerate(steps, noise=()):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    return _loop(*accelerator.prepare(*_parts(steps, noise)), accelerator.backward)


def ignite(steps, noise=()):
    from ignite.engine import create_supervised_trainer

    model, optimizer, batches = _parts(steps, noise)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    return _second_epoch(lambda: trainer.run(batches, max_epochs=1), steps)


def lightning(steps, noise=()):
    import lightning as L

    logging.disable(logging.WARNING)
    model, optimizer, batches = _parts(steps, noise)
    starts = []

    class Module(L.LightningModule):
        def on_train_epoch_start(self):
            starts.append(time.perf_counter())

        def training_step(self, batch, index):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(module, batches)
    return (time.perf_counter() - starts[1]) / steps * 1e6
