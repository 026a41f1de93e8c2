"""Policies, tasks and loggers that look at a run, as a user would write them."""

import json
import os
import random
from pathlib import Path

import torch

from steadytrain.contracts import Histogram, Image, Logger, Policy, Text, Update
from steadytrain.tasks import Classification


class Gallery(Policy):
    def __init__(self, model):
        self.model = model

    def epoch_started(self, event):
        return {"first": Histogram(self.model.head.weight)}

    def step_finished(self, event):
        return {"note": Text(f"<b>step</b> *{event.step}*")} if event.step % 4 == 0 else None

    def while_evaluating(self, event):
        assert not (event.model.training or torch.is_grad_enabled())
        return {"noise": Image(torch.rand(3, 4, 5)), "bias": event.model.head.bias[0]}


class Showing(Classification):
    def step(self, model, batch):
        output = super().step(model, batch)
        output.metrics = {**output.metrics, "inputs": Image(batch[0].sigmoid())}
        return output


class Telling(Update):
    def __call__(self, step):
        super().__call__(step)
        return {"gradient": Histogram(step.model.head.weight.grad)}


class Diary(Logger):
    """Notes each call, draws random numbers, and fails in the method that the environment names."""

    def note(self, *call):
        random.random(), torch.rand(1)
        with Path("diary.jsonl").open("a") as file:
            print(json.dumps(call), file=file)
        if os.environ.get("FAIL_IN") == call[0]:
            raise ConnectionError("the tracker is down")

    def open(self, run):
        self.note(
            "open",
            run.id,
            run.settings["optimizer.lr"],
            [line.step for line in run.lines() if "train/lr" in line.values],
        )

    def write(self, axis, step, epoch, values):
        self.note("write", axis, step)

    def rewind(self, step):
        self.note("rewind", step)

    def close(self, status, metrics):
        self.note("close", status, "val/loss" in metrics)
