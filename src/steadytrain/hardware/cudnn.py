"""Works around what cuDNN does to torch's recurrent layers, which would spoil a run in silence."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.tensors import map_tensors


def recurrent_layers(model: nn.Module) -> list[nn.RNNBase]:
    """Returns the model's RNN, LSTM and GRU modules."""
    return [module for module in model.modules() if isinstance(module, nn.RNNBase)]


def keep_weights_in_place(model: nn.Module) -> None:
    """Disables `flatten_parameters`, which would move the weights to a buffer that FSDP never gathers into."""
    for layer in recurrent_layers(model):
        vars(layer)["flatten_parameters"] = lambda: None
        warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous")


def exempt_from_autocast(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Makes recurrent layers compute in their weights' dtype where autocast to `dtype` would go wrong.

    Under bfloat16, cuDNN would compute in float16 with nothing to scale the loss. A CPU may lack an LSTM for `dtype`.
    """
    for layer in recurrent_layers(model):
        if device.type == "cpu":
            is_exempt = isinstance(layer, nn.LSTM) and not _has_cpu_lstm(dtype)
        else:
            is_exempt = dtype == torch.bfloat16
        was_exempted = dtype in getattr(layer.forward, "args", ())  # by an earlier call
        if is_exempt and not was_exempted:
            vars(layer)["forward"] = partial(_forward_without, dtype, layer, layer.forward)


@cache
def _has_cpu_lstm(dtype: torch.dtype) -> bool:
    """Returns whether an LSTM runs in this dtype on the CPU. oneDNN raises on a processor that lacks the type."""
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
    """Makes the layers' dropout depend only on the device's generator. Call this before each step.

    cuDNN's own dropout state cannot be saved, but it is drawn anew whenever the generator's state is set.
    """
    if any(layer.dropout for layer in layers):
        module = torch.get_device_module(device)
        module.set_rng_state(module.get_rng_state(device), device)
