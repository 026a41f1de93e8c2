"""A multilayer perceptron."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction
from steadytrain.errors import UsageError


class MLP(nn.Module):
    """Linear layers with activations between them, on a flattened input."""

    domain = "samples"

    def __init__(
        self,
        input_size: Count | None = None,
        output_size: Count | None = None,
        hidden_size: Count = 64,
        layers: Count = 2,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        if input_size is None or output_size is None:
            missing = "input_size" if input_size is None else "output_size"
            raise UsageError(f"model.{missing} cannot be read off this data. Set it.")
        self.dropout = dropout
        widths = [input_size, *[hidden_size] * layers]
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.head = nn.Linear(hidden_size, output_size)

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.reshape(len(inputs), -1) if inputs.ndim != 2 else inputs
        for layer in self.hidden:
            values = layer(values).relu()
            if self.dropout:
                values = F.dropout(values, self.dropout, self.training)
        return self.head(values)
