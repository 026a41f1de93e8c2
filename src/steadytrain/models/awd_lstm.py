"""AWD-LSTM: Merity, Keskar and Socher, "Regularizing and Optimizing LSTM Language Models", 2017."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction, NonNegative
from steadytrain.kernels import dropout, dropout_mask
from steadytrain.models.language_model import Features, LanguageModel, output_layer, run_lstm


class AWDLSTM(LanguageModel):
    """An LSTM with dropout on weights, words and whole sequences, and activation penalties."""

    def __init__(
        self,
        vocab_size: Count,
        embedding_size: Count = 400,
        hidden_size: Count = 1150,
        layers: Count = 3,
        output_dropout: Fraction = 0.4,
        hidden_dropout: Fraction = 0.25,
        input_dropout: Fraction = 0.4,
        word_dropout: Fraction = 0.1,
        weight_dropout: Fraction = 0.5,
        alpha: NonNegative = 2.0,
        beta: NonNegative = 1.0,
        tied: bool = True,
        unigram_bias: bool = False,
        token_counts: Tensor | None = None,
        adaptive_cutoffs: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.output_dropout = output_dropout
        self.hidden_dropout = hidden_dropout
        self.input_dropout = input_dropout
        self.word_dropout = word_dropout
        self.weight_dropout = weight_dropout
        self.alpha = alpha
        self.beta = beta
        widths = [embedding_size, *[hidden_size] * (layers - 1), embedding_size if tied else hidden_size]
        self.embedding = nn.Embedding(vocab_size, embedding_size)
        self.lstms = nn.ModuleList(nn.LSTM(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.head = output_layer(widths[-1], vocab_size, adaptive_cutoffs, token_counts)
        if tied:
            self.head.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.head.weight, -0.1, 0.1)
        nn.init.zeros_(self.head.bias)
        if unigram_bias:
            self._start_at_unigram(token_counts)

    def features(self, tokens: Tensor, state: Any = None) -> Features:
        tokens = tokens.t()
        values = self.embedding(tokens)
        if self.training and self.word_dropout:
            # One draw per word type; masking the looked-up rows spares a copy of the whole table.
            values = values * dropout_mask(values, (len(self.embedding.weight), 1), self.word_dropout)[tokens]
        weight_dropout = self.weight_dropout if self.training else 0.0
        carried = []
        for index, layer in enumerate(self.lstms):
            values = self._locked_dropout(values, self.hidden_dropout if index else self.input_dropout)
            values, layer_state = run_lstm(layer, values, state and state[index], weight_dropout)  # type: ignore[arg-type]
            carried.append(layer_state)
        dropped = self._locked_dropout(values, self.output_dropout)
        penalties = {}
        if self.training:
            change = (values[1:] - values[:-1]).float()
            penalties["activation"] = self.alpha * dropped.float().square().mean()
            penalties["temporal"] = self.beta * change.square().sum() / max(change.numel(), 1)
        return Features(dropped.transpose(0, 1), carried, penalties)

    def _locked_dropout(self, values: Tensor, rate: float) -> Tensor:
        """Applies dropout with one mask for all time steps."""
        return dropout(values, rate, (1, *values.shape[1:])) if self.training else values
