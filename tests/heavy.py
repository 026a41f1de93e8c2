"""Users' code that is hard on memory or on processes."""

import gc
import os
import signal
import time
import weakref
from pathlib import Path

import psutil
import torch
from torch import nn

from steadytrain.contracts import Policy
from steadytrain.tasks import Classification


class ManyClasses(torch.utils.data.Dataset):
    def __init__(self, rows, classes):
        self.points, self.labels = torch.randn(rows, 16), torch.arange(rows) % classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.points[index], self.labels[index]


class Large(torch.utils.data.Dataset):
    """A batch of these is more than a pipe holds."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return {"input": torch.ones(4), "target": index % 3, "text": f"{index:>100000}"}


class ShortOfMemory(nn.Linear):
    """Has room for one step's activations, and fails at the tenth step even so."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, points):
        activations = super().forward(points)
        if self.training:
            self.steps += 1
            if _held[0]() is not None or self.steps == 10:
                _held[0] = weakref.ref(activations)
                raise torch.OutOfMemoryError("out of memory")
        return activations


_held = [lambda: None]


class CountsModels(Policy):
    """Logs how many earlier jobs' models are alive, under a collector that never runs by itself."""

    def __init__(self, model):
        gc.disable()
        self.earlier = sum(model() is not None for model in _models)
        _models.append(weakref.ref(model))

    def epoch_finished(self, event):
        return {"earlier_models": self.earlier}


_models = []


class DiesWhileSampling(Classification):
    def examples_to_log(self, model, batch, count):
        os.kill(os.getpid(), signal.SIGKILL)


class InBfloat16(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.bfloat16()

    def forward(self, points):
        return super().forward(points.bfloat16()).float()


class SaysItsGPUs(Policy):
    def run_started(self, event):
        Path("visible.txt").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))


def survivors_of_a_kill(process, seconds=20):
    """Kills a process, and returns those of its descendants that do not end with it."""
    helpers = psutil.Process(process.pid).children(recursive=True)
    assert helpers
    process.kill()
    deadline = time.monotonic() + seconds
    while (helpers := list(filter(_is_alive, helpers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for helper in helpers:
        helper.kill()
    return helpers


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
