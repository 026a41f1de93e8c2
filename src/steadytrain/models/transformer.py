"""A causal Transformer with rotary positions, normalised queries and keys, and squared ReLU."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction
from steadytrain.kernels import dropout
from steadytrain.models.blocks import Block, rotation
from steadytrain.models.language_model import Features, LanguageModel, output_layer


class Transformer(LanguageModel):
    """A stack of causal blocks between an embedding and an output layer."""

    is_whole_in_forward = True

    def __init__(
        self,
        vocab_size: Count,
        width: Count = 128,
        layers: Count = 2,
        heads: Count = 4,
        feed_forward: Count | None = None,
        dropout: Fraction = 0.0,
        tied: bool = False,
        unigram_bias: bool = False,
        token_counts: Tensor | None = None,
        adaptive_cutoffs: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self._head_width = width // heads
        self._embedding_scale = width**0.5
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(
            Block(width, heads, feed_forward or 4 * width, causal=True) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = output_layer(width, vocab_size, adaptive_cutoffs, token_counts)
        nn.init.normal_(self.embedding.weight, std=0.02)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)
        if tied:
            self.head.weight = self.embedding.weight
        if unigram_bias:
            self._start_at_unigram(token_counts)

    def features(self, tokens: Tensor, state: Any = None) -> Features:
        rate = self.dropout if self.training else 0.0
        turn = rotation(tokens.shape[1], self._head_width, tokens.device)
        values = dropout(self.embedding(tokens) * self._embedding_scale, rate)
        for block in self.blocks:
            values = block(values, rate, turn=turn)
        return Features(self.norm(values))
