"""Faster forms of a few operations. All but packing are for the CPU: other devices, and compiled code, use torch's own."""

from steadytrain.kernels.adaptive_softmax import AdaptiveSoftmax
from steadytrain.kernels.attention import attention
from steadytrain.kernels.dropout import dropout, dropout_mask
from steadytrain.kernels.head_loss import head_loss
from steadytrain.kernels.linear import Linear, linear
from steadytrain.kernels.output_loss import TokenLosses, output_loss

__all__ = [
    "AdaptiveSoftmax",
    "Linear",
    "TokenLosses",
    "attention",
    "dropout",
    "dropout_mask",
    "head_loss",
    "linear",
    "output_loss",
]
