"""One small MLP under five training loops. Each returns microseconds per step, after a warm-up epoch."""

import logging
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


class Samples(TensorDataset):
    def __init__(self, steps=4000):
        random = torch.Generator().manual_seed(0)
        super().__init__(
            torch.randn(16 * steps, 32, generator=random), torch.randint(10, (16 * steps,), generator=random)
        )


def _parts(steps):
    """The batches are cut beforehand, so the baselines pay for no loader."""
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    batches = list(zip(*(tensor.split(16) for tensor in Samples(steps).tensors), strict=True))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batches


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


def bare(steps):
    return _loop(*_parts(steps), torch.Tensor.backward)


def accelerate(steps):
    from accelerate import Accelerator

    accelerator, (model, optimizer, batches) = Accelerator(cpu=True), _parts(steps)
    return _loop(*accelerator.prepare(model, optimizer), batches, accelerator.backward)


def ignite(steps):
    from ignite.engine import create_supervised_trainer

    model, optimizer, batches = _parts(steps)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    return _second_epoch(lambda: trainer.run(batches, max_epochs=1), steps)


def lightning(steps):
    import lightning as L

    logging.disable(logging.WARNING)
    model, optimizer, batches = _parts(steps)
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
    L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(
        module, torch.utils.data.DataLoader(batches, batch_size=None)
    )
    return (time.perf_counter() - starts[1]) / steps * 1e6
