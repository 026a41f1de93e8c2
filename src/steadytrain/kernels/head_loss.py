"""Chooses the fastest way from hidden states, through any output layer, to their losses."""

from torch import Tensor, nn

from steadytrain.kernels.adaptive_softmax import AdaptiveSoftmax
from steadytrain.kernels.linear import Linear, is_plain
from steadytrain.kernels.output_loss import TokenLosses, output_loss


def head_loss(head: nn.Module, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> TokenLosses:
    """Returns `TokenLosses.of(head(hidden), targets, smoothing)`, fused if the head is a known, unhooked layer."""
    if isinstance(head, nn.Linear) and is_plain(head, nn.Linear, Linear):
        return output_loss(hidden, head.weight, head.bias, targets, smoothing)
    if isinstance(head, AdaptiveSoftmax) and is_plain(head, AdaptiveSoftmax) and not smoothing:
        return head.token_losses(hidden, targets)
    return TokenLosses.of(head(hidden), targets, smoothing)
