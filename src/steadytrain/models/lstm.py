"""The plain stacked LSTM language model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction, Positive
from steadytrain.errors import UsageError
from steadytrain.kernels import dropout
from steadytrain.models.language_model import Features, LanguageModel, output_layer, run_lstm


class LSTM(LanguageModel):
    """Stacked LSTM layers between an embedding and an output layer."""

    def __init__(
        self,
        vocab_size: Count,
        embedding_size: Count = 200,
        hidden_size: Count = 200,
        layers: Count = 2,
        dropout: Fraction = 0.2,
        tied: bool = False,
        init_range: Positive | None = None,
        unigram_bias: bool = False,
        token_counts: Tensor | None = None,
        adaptive_cutoffs: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if tied and embedding_size != hidden_size:
            raise UsageError("model.tied needs model.embedding_size and model.hidden_size to be equal.")
        self.dropout = dropout
        self.embedding = nn.Embedding(vocab_size, embedding_size)
        self.lstms = nn.ModuleList(
            nn.LSTM(hidden_size if index else embedding_size, hidden_size) for index in range(layers)
        )
        self.head = output_layer(hidden_size, vocab_size, adaptive_cutoffs, token_counts)
        if tied:
            self.head.weight = self.embedding.weight
        nn.init.zeros_(self.head.bias)
        for parameter in self.parameters() if init_range else (self.embedding.weight, self.head.weight):
            nn.init.uniform_(parameter, -(init_range or 0.1), init_range or 0.1)
        if unigram_bias:
            self._start_at_unigram(token_counts)

    def features(self, tokens: Tensor, state: Any = None) -> Features:
        rate = self.dropout if self.training else 0.0
        values = self.embedding(tokens.t())
        carried = []
        for index, layer in enumerate(self.lstms):
            values, layer_state = run_lstm(layer, dropout(values, rate), state and state[index])  # type: ignore[arg-type]
            carried.append(layer_state)
        return Features(dropout(values, rate).transpose(0, 1), carried)
