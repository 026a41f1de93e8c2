"""Works around what cuDNN does to torch's recurrent layers, which would spoil a run in silence."""

import warnings
from collections.abc import Callable
from functools import cache, partial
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


def exempt_from_autocast(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Where that would go wrong. Under bfloat16, cuDNN would compute in float16, and nothing scales the loss."""
    for layer in recurrent_layers(model):
        if device.type == "cpu":
            is_exempt = isinstance(layer, nn.LSTM) and not _has_cpu_lstm(dtype)
        else:
            is_exempt = dtype == torch.bfloat16
        was_exempted = dtype in getattr(layer.forward, "args", ())  # a caller's model may come again
        if is_exempt and not was_exempted:
            vars(layer)["forward"] = partial(_forward_without, dtype, layer, layer.forward)


@cache
def _has_cpu_lstm(dtype: torch.dtype) -> bool:
    """oneDNN raises on a processor that lacks the type."""
    try:
        with torch.random.fork_rng([]), torch.enable_grad(), torch.autocast("cpu", dtype):
            nn.LSTM(2, 2)(torch.zeros(1, 1, 2))
    except RuntimeError:
        return False
    return True


def _forward_without(
    dtype: torch.dtype, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    weight = next(layer.parameters())
    device = weight.device.type
    if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype):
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
