"""Faster CPU forms of three operations. Other devices, and compiled code, use torch's own."""

from steadytrain.kernels.dropout import dropout, dropout_mask
from steadytrain.kernels.linear import Linear, has_fast_bfloat16, linear
from steadytrain.kernels.output_loss import TokenLosses, output_loss

__all__ = ["Linear", "TokenLosses", "dropout", "dropout_mask", "has_fast_bfloat16", "linear", "output_loss"]
