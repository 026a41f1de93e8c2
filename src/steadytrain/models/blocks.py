"""The pre-norm Transformer block that the causal model and the encoder-decoder are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.errors import UsageError
from steadytrain.kernels import Linear, attention, dropout

# One block's keys and values while decoding, each (2, batch, heads, time, head width).
Cache = dict[str, Tensor]
Rotation = tuple[Tensor, Tensor]


def angles(start: int, length: int, width: int, device: torch.device) -> Tensor:
    """Returns the (length, width / 2) angles of the positions from `start` on, for sinusoidal or rotary encoding."""
    frequencies = 10_000.0 ** -(torch.arange(0, width, 2, device=device) / width)
    return torch.arange(start, start + length, device=device)[:, None] * frequencies


def rotation(length: int, width: int, device: torch.device) -> Rotation:
    """Returns the cosines and signed sines, each (length, width), that rotate queries and keys by their position."""
    turn = angles(0, length, width, device)
    return turn.cos().repeat(1, 2), torch.cat([-turn.sin(), turn.sin()], -1)


def _rotate(values: Tensor, by: Rotation) -> Tensor:
    cos, sin = by
    return torch.addcmul(values * cos.to(values), values.roll(values.shape[-1] // 2, -1), sin.to(values))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    return attention(queries, keys, values, mask, causal).transpose(1, 2).flatten(2)


def _output_projection(inputs: int, outputs: int) -> Linear:
    """Returns a layer of zeros, so that each block starts as the identity."""
    layer = Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _split_heads(values: Tensor, parts: int, heads: int) -> Tensor:
    return values.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


class SelfAttention(nn.Module):
    """Multi-head self-attention. Given a rotation, it normalises queries and keys and then rotates them."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self._heads, self._causal = heads, causal
        self.norm = nn.LayerNorm(width, bias=False)
        self.project = Linear(width, 3 * width, bias=False)
        self.output = _output_projection(width, width)

    def forward(
        self, values: Tensor, mask: Tensor | None, turn: Rotation | None, cache: Cache | None
    ) -> Tensor:
        queries, keys, contents = _split_heads(self.project(self.norm(values)), 3, self._heads)
        if turn is not None:
            queries, keys = (_rotate(F.layer_norm(part, part.shape[-1:]), turn) for part in (queries, keys))
        if cache is not None:
            latest = torch.stack([keys, contents])
            cache["self"] = torch.cat([cache["self"], latest], 3) if "self" in cache else latest
            keys, contents = cache["self"]
        # With a cache there is one query, the latest, and it may see every key.
        return self.output(_attend(queries, keys, contents, mask, self._causal and cache is None))


class CrossAttention(nn.Module):
    """Multi-head attention from the decoder to the encoder's output."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.norm = nn.LayerNorm(width, bias=False)
        self.query = Linear(width, width, bias=False)
        self.project = Linear(width, 2 * width, bias=False)
        self.output = _output_projection(width, width)

    def forward(self, values: Tensor, memory: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        cache = {} if cache is None else cache
        if "memory" not in cache:
            cache["memory"] = _split_heads(self.project(memory), 2, self._heads)
        keys, contents = cache["memory"]
        queries = self.query(self.norm(values)).unflatten(-1, (self._heads, -1)).transpose(1, 2)
        return self.output(_attend(queries, keys, contents, mask, causal=False))


class FeedForward(nn.Module):
    """Two linear layers with a squared ReLU between them, applied to each position."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, bias=False)
        self.expand = Linear(width, hidden, bias=False)
        self.output = _output_projection(hidden, width)

    def forward(self, values: Tensor) -> Tensor:
        active = self.expand(self.norm(values)).relu()
        return self.output(active * active)


class Block(nn.Module):
    """Self-attention, cross-attention if asked for, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, feed_forward: int, causal: bool, cross: bool = False) -> None:
        super().__init__()
        if width % (2 * heads):
            raise UsageError(f"model.width ({width}) must be a multiple of twice model.heads ({heads}).")
        self.attention = SelfAttention(width, heads, causal)
        self.cross_attention = CrossAttention(width, heads) if cross else None
        self.feed_forward = FeedForward(width, feed_forward)

    def forward(
        self,
        values: Tensor,
        rate: float,
        *,
        mask: Tensor | None = None,
        turn: Rotation | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        values = values + dropout(self.attention(values, mask, turn, cache), rate)
        if self.cross_attention is not None:
            values = values + dropout(self.cross_attention(values, memory, memory_mask, cache), rate)
        return values + dropout(self.feed_forward(values), rate)
