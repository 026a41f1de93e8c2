"""`scaled_dot_product_attention`, but as two plain products for short sequences on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to so many keys, the fused CPU kernel's many tiny products take up to twice as long.
_SHORT = 128


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Returns scaled dot-product attention over tensors of (batch, heads, time, width).

    `mask` is True at the keys that may be seen.
    """
    if not queries.is_cpu or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    fused = keys.shape[2] > _SHORT or queries.shape[2] == 1
    # In 16 bits the fused kernel is several times slower, and the products are compiled for each odd shape.
    if queries.dtype.itemsize == 2 and (fused or keys.shape[2] % 32):
        with torch.autocast("cpu", enabled=False):
            return attention(queries.float(), keys.float(), values.float(), mask, causal)
    if fused:
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    scores = (queries * queries.shape[3] ** -0.5) @ keys.contiguous().mT
    if causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    if mask is not None:
        scores += scores.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ values
