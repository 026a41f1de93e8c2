"""Matrix products through oneDNN on AMD's AVX-512 processors, where torch's default runs at half speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.hardware.devices import processor_flags
from steadytrain.hardware.torch_private import may_be_hooked, onednn_linear

# Below this many multiplications the call's own cost outweighs the gain.
_WORTHWHILE = 2**22
ROW_MULTIPLE = 32


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Returns whether the layer is exactly of one of these classes, with no hooks and no patched `forward`."""
    return type(layer) in kinds and "forward" not in vars(layer) and not may_be_hooked(layer)


def prefers_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Returns whether oneDNN is faster for this product: a large one in float32, on an AMD CPU with AVX-512."""
    return (
        inputs.is_cpu
        and not torch.compiler.is_compiling()
        and inputs.numel() * len(weight) >= _WORTHWHILE
        and inputs.dtype == weight.dtype == torch.float32
        and {"AuthenticAMD", "avx512f"} <= processor_flags()
        and torch.backends.mkldnn.is_available()
    )


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` by the faster backend, for use outside autograd."""
    if prefers_onednn(inputs, weight):
        return onednn_linear(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    """Returns `output_grad.T @ inputs`. oneDNN copies a transposed left side, so the narrower one goes there."""
    if not prefers_onednn(output_grad, inputs.t()):
        return output_grad.t() @ inputs
    if output_grad.shape[1] <= inputs.shape[1]:
        return product(output_grad.t().contiguous(), inputs.t())
    return product(inputs.t().contiguous(), output_grad.t()).t()


class _OneDNNLinear(torch.autograd.Function):
    """A linear layer whose forward and backward products go through oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer has no use for its inputs, which may then be freed.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(rows, weight.t()).view(*grad.shape[:-1], -1) if for_inputs else None,
            weight_gradient(rows, inputs.reshape(len(rows), -1)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear`, through oneDNN where that is faster. Unlike `product`, it is safe under autograd."""
    rows = inputs.numel() // inputs.shape[-1]
    if spare := spare_rows(inputs, weight):
        padded = F.pad(inputs.reshape(rows, -1), (0, 0, 0, spare))
        return linear(padded, weight, bias)[:rows].view(*inputs.shape[:-1], -1)
    if not torch.is_autocast_enabled("cpu") and prefers_onednn(inputs, weight):
        return _OneDNNLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def spare_rows(inputs: Tensor, weight: Tensor) -> int:
    """Returns how many rows of padding to add to the inputs, so that oneDNN meets few shapes.

    oneDNN compiles a kernel for each shape, which costs as much as several products.
    """
    in_16_bits = inputs.is_cpu and torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    rows = inputs.numel() // inputs.shape[-1]
    return (
        -rows % ROW_MULTIPLE if rows > ROW_MULTIPLE and (in_16_bits or prefers_onednn(inputs, weight)) else 0
    )


class Linear(nn.Linear):
    """An `nn.Linear`, with the same parameters, that computes through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_faster_linear(model: nn.Module) -> None:
    """Makes each plain `nn.Linear` of a model a `Linear`, in place."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
