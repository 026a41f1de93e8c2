"""Works around three things that cuDNN does to torch's recurrent layers, each of which would spoil a run in silence."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.tensors import map_tensors


def recurrent_layers(model: nn.Module) -> list[nn.RNNBase]:
    return [module for module in model.modules() if isinstance(module, nn.RNNBase)]


def keep_weights_in_place(model: nn.Module) -> None:
    """`flatten_parameters` points the weights at a new buffer, which FSDP would never gather into again."""
    for layer in recurrent_layers(model):
        vars(layer)["flatten_parameters"] = lambda: None
        warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous")


def exempt_from_bfloat16(model: nn.Module) -> None:
    """Autocast would run them in float16, and under bfloat16 nothing scales the loss."""
    for layer in recurrent_layers(model):
        if getattr(layer.forward, "func", None) is not _forward_without_bfloat16:
            vars(layer)["forward"] = partial(_forward_without_bfloat16, layer, layer.forward)


def _forward_without_bfloat16(
    layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    weight = next(layer.parameters())
    device = weight.device.type
    if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16):
        return forward(*args, **kwargs)

    def like_weights(tensor: Tensor) -> Tensor:
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    with torch.autocast(device, enabled=False):
        return forward(*map_tensors(like_weights, args), **map_tensors(like_weights, kwargs))


def reseed_dropout(layers: list[nn.RNNBase], device: torch.device) -> None:
    """Their `dropout` has a state that cannot be saved. Setting the generator has it drawn anew from that."""
    if any(layer.dropout for layer in layers):
        module = torch.get_device_module(device)
        module.set_rng_state(module.get_rng_state(device), device)
