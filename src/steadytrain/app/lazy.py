"""Gives lazy modules their shapes, before an optimizer or DDP takes their parameters."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from steadytrain.app.building import build
from steadytrain.app.components import Config, entries
from steadytrain.boundary import modes
from steadytrain.boundary.packing import copied
from steadytrain.contracts import Data, Shard
from steadytrain.errors import UsageError
from steadytrain.tensors import to_device


def lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


def materialise(model: nn.Module, data: Data, config: Config) -> None:
    """By a dry run on the first batch, in eval mode."""
    task, device = build("task", config["task"], **data.facts()), next(model.parameters()).device
    stream, state = data.stream("train", config["seed"], Shard()), copied(task.state_dict())
    try:
        batch = to_device(next(stream).data, device)
    finally:
        stream.close()
    task.to(device)
    with modes.evaluating(model), torch.enable_grad():  # a gradient penalty needs a graph
        for method in ("step", *(f"{name}_loss" for name in entries(config, "optimizers"))):
            if lazy_names(model) and hasattr(task, method):
                getattr(task, method)(model, batch)
    task.load_state_dict(state)
    if names := lazy_names(model):
        raise UsageError(
            f"model.{names[0]} is lazy, and a pass in eval mode does not reach it. Give that layer its sizes."
        )
