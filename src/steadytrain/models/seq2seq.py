"""An encoder-decoder Transformer with sinusoidal positions."""

import torch
from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction
from steadytrain.errors import UsageError
from steadytrain.kernels import Linear, dropout
from steadytrain.models.blocks import Block, Cache, angles


class Seq2Seq(nn.Module):
    """An encoder-decoder Transformer. Its methods take masks of (batch, source length), True at real tokens."""

    domain = "parallel text"

    def __init__(
        self,
        source_vocab_size: Count,
        vocab_size: Count,
        width: Count = 128,
        encoder_layers: Count = 2,
        decoder_layers: Count = 2,
        heads: Count = 4,
        feed_forward: Count = 256,
        dropout: Fraction = 0.1,
        shared_embeddings: bool = False,
        tied: bool = True,
        shared_vocabulary: bool | None = None,
    ) -> None:
        super().__init__()
        if shared_embeddings and (shared_vocabulary is False or source_vocab_size != vocab_size):
            raise UsageError("model.shared_embeddings needs data.shared_vocabulary=true.")
        self.dropout = dropout
        self.embedding = nn.Embedding(vocab_size, width)
        self.source_embedding = (
            self.embedding if shared_embeddings else nn.Embedding(source_vocab_size, width)
        )
        self.encoder = nn.ModuleList(
            Block(width, heads, feed_forward, causal=False) for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            Block(width, heads, feed_forward, causal=True, cross=True) for _ in range(decoder_layers)
        )
        self.encoder_norm = nn.LayerNorm(width, bias=False)
        self.decoder_norm = nn.LayerNorm(width, bias=False)
        self.head = Linear(width, vocab_size, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        for layer in (self.embedding, self.source_embedding, self.head):
            nn.init.normal_(layer.weight, std=0.5 * width**-0.5)

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        """Returns the encoder's output, (batch, source length, width), which `decode` takes as `memory`."""
        rate = self.dropout if self.training else 0.0
        values = dropout(_embed(self.source_embedding, source, 0), rate)
        for block in self.encoder:
            values = block(values, rate, mask=mask[:, None, None])
        return self.encoder_norm(values)

    def decode(
        self, tokens: Tensor, memory: Tensor, mask: Tensor, caches: list[Cache] | None = None
    ) -> Tensor:
        """Returns the hidden states for `head`. With `caches`, a list that starts empty, pass one token at a time."""
        rate = self.dropout if self.training else 0.0
        start = caches[0]["self"].shape[3] if caches else 0
        if caches == []:
            caches.extend({} for _ in self.decoder)
        values = dropout(_embed(self.embedding, tokens, start), rate)
        for index, block in enumerate(self.decoder):
            cache = caches[index] if caches else None
            values = block(values, rate, memory=memory, memory_mask=mask[:, None, None], cache=cache)
        return self.decoder_norm(values)

    def forward(self, source: Tensor, mask: Tensor, tokens: Tensor) -> Tensor:
        return self.head(self.decode(tokens, self.encode(source, mask), mask))


def _embed(table: nn.Embedding, tokens: Tensor, start: int) -> Tensor:
    width = table.embedding_dim
    turn = angles(start, tokens.shape[1], width, tokens.device)
    return torch.add(torch.cat([turn.sin(), turn.cos()], -1), table(tokens), alpha=width**0.5)
