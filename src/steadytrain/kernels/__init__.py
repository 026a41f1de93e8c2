"""Faster CPU forms of five operations. Other devices, and compiled code, use torch's own."""

from steadytrain.kernels.attention import attention
from steadytrain.kernels.dropout import dropout, dropout_mask
from steadytrain.kernels.linear import Linear, has_fast_bfloat16, linear
from steadytrain.kernels.output_loss import TokenLosses, head_loss, output_loss

__all__ = [
    "Linear",
    "TokenLosses",
    "attention",
    "dropout",
    "dropout_mask",
    "has_fast_bfloat16",
    "head_loss",
    "linear",
    "output_loss",
]
