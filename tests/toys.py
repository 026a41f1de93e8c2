"""Datasets, models and policies as a user would write them."""

import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from steadytrain.contracts import Alarm, Output, Policy, Save, SkipUpdate, Stop, Task
from steadytrain.contracts.policies import ignores_gradients
from steadytrain.engine.trainer import Trainer


class Points(Dataset):
    """Three noisy classes. `poison` names a sample whose input is multiplied by `poison_by`."""

    def __init__(self, size, seed, jitter=0.0, poison=None, poison_by=1e4, as_dict=False):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % 3
        self.points = torch.eye(3, 4)[self.labels] * 1.5 + torch.randn(size, 4, generator=generator)
        if poison is not None:
            self.points[poison] = torch.eye(3, 4)[(self.labels[poison] + 1) % 3] * float(poison_by)
        self.seed, self.jitter, self.as_dict = seed, jitter, as_dict

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if os.environ.get("SIGNAL_AT_SAMPLE") == f"{self.seed}:{index}":
            os.kill(os.getpid(), signal.SIGUSR1)
        if trace := os.environ.get("TRACE_READS"):
            with open(trace, "a") as file:
                file.write(f"{self.seed} {index}\n")
        point = self.points[index]
        if self.jitter:
            point = point + self.jitter * (torch.randn(4) + random.random() + np.random.rand())
        return {"x": point, "label": self.labels[index]} if self.as_dict else (point, self.labels[index])


class Stream(IterableDataset):
    def __init__(self, size):
        self.points = Points(size, 0, jitter=0.1)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class StatefulStream(Stream):
    def __init__(self, size):
        super().__init__(size)
        self.position = self.passes = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.points[(self.position + 7 * self.passes) % len(self.points)]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Net(nn.Module):
    """With tied, frozen and unused parameters, and optionally running statistics."""

    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.drop = nn.Dropout(dropout)
        self.second, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.second.weight
        self.frozen = nn.Parameter(torch.ones(8), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.drop(self.norm(self.first(x)).relu()) * self.frozen
        return self.head(hidden + self.tied(self.second(hidden).tanh()))


class Broken(Net):
    def forward(self, x):
        raise KeyError("a mistake in the user's model")


class Slope(nn.Module):
    """Its loss has the gradient 1, so that an SGD update is exactly the learning rate."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.drop = nn.Dropout(0.0)


class SlopeTask(Task):
    def __init__(self, gain=1.0):
        self.gain = gain

    def step(self, model, batch):
        count = len(batch[0])
        dropped = (model.drop(torch.ones(20_000)) == 0).float().mean()
        arrays = {"nested": [{"x": batch[0]}, batch[1]], "count": count, "ragged": torch.ones(count, count)}
        return Output(
            self.gain * model.weight.expand(count), count, parts={"dropped": dropped * count}, arrays=arrays
        )


def finish_saving():
    """Saves run in the background. Without this, what a test finds in the folder depends on the disk's speed."""
    if not os.environ.get("IN_A_SAVE"):
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        next(one for one in callers if isinstance(one, Trainer)).checkpoints.wait()


class Signaller(Policy):
    """Does what the environment says, at the steps that it names.

    After each step in SIGNAL_AT, this process sends itself SIGNAL. After HOLD_AT it waits for the file `go`,
    or for HOLD_UNTIL_SIGNAL. FAIL_AT raises in the middle of a step.
    A hold or a SIGKILL lets the save in hand finish first, unless IN_A_SAVE is set.
    """

    def step_finished(self, event):
        if os.environ.get("ONLY_RANK", os.environ.get("RANK")) != os.environ.get("RANK"):
            return
        if os.environ.get("ONLY_IN", "") not in str(self.folder):
            return
        if str(event.step) == os.environ.get("HOLD_AT"):
            self.hold(os.environ.get("HOLD_UNTIL_SIGNAL"))
        if str(event.step) in os.environ.get("SIGNAL_AT", "").split(","):
            if once := os.environ.get("ONLY_ONCE"):
                if Path(once).exists():
                    return
                Path(once).touch()
            number = getattr(signal, os.environ.get("SIGNAL", "SIGUSR1"))
            if number == signal.SIGKILL:
                finish_saving()
            os.kill(os.getpid(), number)

    def hold(self, name):
        finish_saving()
        if name:  # which is then passed on to the run's own handler
            number = getattr(signal, name)
            handler = signal.signal(number, lambda *caught: (handler(*caught), Path("go").touch()))
        Path(f"holding-{os.getpid()}").touch()
        while not Path("go").exists():
            time.sleep(0.005)
        if name:
            Path("go").unlink()

    def run_started(self, event):
        self.folder = event.folder

    @ignores_gradients
    def gradients_ready(self, event):
        if str(event.step) == os.environ.get("FAIL_AT"):
            raise ZeroDivisionError("a mistake in the user's policy")


class Asker(Policy):
    """Makes one request at one step, in one process."""

    def __init__(self, request, step, hook="gradients_ready", rank=0):
        self.request = {"skip": SkipUpdate(), "save": Save(), "stop": Stop("asked"), "alarm": Alarm("mine")}[
            request
        ]
        self.step, self.hook = step, hook
        self.active = rank == int(os.environ.get("RANK", 0))

    def gradients_ready(self, event):
        return (
            self.request
            if self.active and (event.step, self.hook) == (self.step, "gradients_ready")
            else None
        )

    def step_finished(self, event):
        return (
            self.request if self.active and (event.step, self.hook) == (self.step, "step_finished") else None
        )


class Counter(Policy):
    def __init__(self):
        self.steps = 0

    def step_finished(self, event):
        self.steps += 1

    def epoch_finished(self, event):
        return {"steps": self.steps}

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class StepTrace(Policy):
    """Notes each step that any process takes in the run's folder."""

    def run_started(self, event):
        self.path = event.folder / "steps.txt"

    def step_finished(self, event):
        with self.path.open("a") as file:
            print(event.step, file=file)


class Leak(Policy):
    def __init__(self):
        self.kept = []

    def epoch_started(self, event):
        self.kept.append(np.ones(2**23))


def halving(epoch, start, floor=0.0):
    return max(floor, start / 2**epoch)


def recall(guess, truth, label):
    return ((guess == label) & (truth == label)).sum() / (truth == label).sum()


def two_part_loss(prediction, target):
    return {
        "fit": nn.functional.cross_entropy(prediction, target, reduction="none"),
        "size": 0.1 * prediction.square().mean(),
    }


def collate_as_dict(samples):
    return {"x": torch.stack([x for x, _ in samples]), "target": torch.stack([y for _, y in samples])}


def root_loss(prediction, target):
    """Finite, with a gradient that is not."""
    return (0 * prediction).sqrt().sum(1)


def draw_bars(root, count=16, splits=("",)):
    """A folder of images in which a bar lies or stands, of several sizes and kinds."""
    from PIL import Image

    random = np.random.default_rng(0)
    for split in splits:
        for at in range(2 * count):
            side = 12 + at % 5
            pixels = random.integers(90, size=(side, side + at % 3, 3), dtype=np.uint8)
            place = random.integers(3, side - 5)
            (pixels.transpose(1, 0, 2) if at % 2 else pixels)[place : place + 2] = 255
            path = Path(
                root, split, "standing" if at % 2 else "lying", f"{at}.{('png', 'JPG', 'bmp')[at % 3]}"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)


def picky_mlp(input_size, output_size, hidden_size, **others):
    """It cannot be built with the size that FAIL_WITH_SIZE names."""
    if os.environ.get("FAIL_WITH_SIZE") == str(hidden_size):
        raise MemoryError("no room")
    return nn.Sequential(nn.Linear(4, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size))


class Notes(Policy):
    """Writes to the working folder, as code does that counts on hydra.job.chdir."""

    def epoch_started(self, event):
        Path("notes.txt").touch()
