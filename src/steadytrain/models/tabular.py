"""A network for tables.

It follows TabM (Gorishniy, Kotelnikov and Babenko, 2025) and RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024).
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from steadytrain.contracts.settings import Count, Fraction
from steadytrain.errors import UsageError
from steadytrain.kernels import dropout
from steadytrain.kernels.linear import is_plain

_MOST_EMBEDDED = 512  # inputs to the first layer from all numbers together, as long as each still has one
_MOST_FLAGS = 128  # with more inputs of 0 and 1 than these, they are embedded to this width
_BEND = 0.5  # slows the embeddings' bends, so that a small table does not learn its noise first
_FIT_BUDGET = 2 * 10**7  # rows times weights, for the linear model
_MOST_FITTED = 10_000  # rows
_FEWEST_FITTED = 200  # with too many weights for even so many rows, there is no linear model


class Tabular(nn.Module):
    """A fitted linear model, and an ensemble of MLPs that learns what that has missed.

    The members share their hidden layers. Each scales the inputs in its own way, and has its own head.
    """

    linear: Tensor | None

    domain = "samples"
    is_ensemble = True  # so the shipped tasks ask for each member's output, and give each a loss of its own

    def __init__(
        self,
        input_size: Count | None = None,
        output_size: Count | None = None,
        input_quantiles: Sequence[Sequence[float]] | None = None,
        training_rows: Callable[[int], tuple[Tensor, Tensor]] | None = None,
        label_names: Sequence[str] | None = None,
        hidden_size: Count = 128,
        layers: Count = 3,
        members: Count = 8,
        embedding_size: Count = 8,
        dropout: Fraction = 0.05,
    ) -> None:
        """A table supplies `input_quantiles`, empty for an input of 0 and 1, and `training_rows(most)`.

        Other data's inputs are taken to be standard normal, and its linear model is zero.
        """
        super().__init__()
        if input_size is None or output_size is None:
            missing = "input_size" if input_size is None else "output_size"
            raise UsageError(f"model.{missing} cannot be read off this data. Set it.")
        quantiles = input_quantiles or [(-3, -1.15, -0.67, -0.32, 0, 0.32, 0.67, 1.15, 3)] * input_size
        self.dropout, self.output_size = dropout, output_size
        numbers, flags = (
            [at for at, points in enumerate(quantiles) if bool(points) == kind] for kind in (True, False)
        )
        size = max(1, min(embedding_size, _MOST_EMBEDDED // max(1, len(numbers))))
        self.numbers = _PiecewiseLinear(numbers, [quantiles[at] for at in numbers], size) if numbers else None
        self.flags = _Flags(flags) if flags else None

        # Matrices that Muon must leave to AdamW are stored as embeddings, which is how it tells them apart.
        flag_width = min(len(flags), _MOST_FLAGS)
        first_scales = [
            torch.randn(members, len(numbers)).repeat_interleave(size, 1),
            torch.randn(members, flag_width),
        ]
        self.scales = nn.Embedding.from_pretrained(torch.cat(first_scales, 1), freeze=False)
        widths = [len(numbers) * size + flag_width, *[hidden_size] * layers]
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.head = nn.Linear(hidden_size, members * output_size)
        with torch.no_grad():  # so that the first predictions are nearly the linear model's
            self.head.weight.mul_(0.05)
            self.head.bias.zero_()

        rows = min(_MOST_FITTED, _FIT_BUDGET // (input_size * output_size))
        self.register_buffer(
            "linear", torch.zeros(input_size + 1, output_size) if rows >= _FEWEST_FITTED else None
        )
        if self.linear is not None and training_rows:
            from steadytrain.models.linear_start import fit_linear  # SciPy is slow to import

            inputs, targets = training_rows(rows)
            needed = (
                targets[0].numel()
                if targets.is_floating_point()
                else max(output_size, int(targets.max()) + 1)
            )
            if needed == output_size:  # a loss of the user's may want other outputs than one for each target
                self.linear = fit_linear(inputs, targets, output_size, bool(label_names))

    def forward(self, inputs: Tensor, by_member: bool = False) -> Tensor:
        """Returns the members' mean, or in training a random member's output for each row.

        With `by_member`, it returns every member's output, as (members, batch, outputs).
        """
        inputs, members = inputs.flatten(1), self.scales.num_embeddings
        embedded = torch.cat([part(inputs) for part in (self.numbers, self.flags) if part is not None], 1)
        values = embedded * self.scales.weight[:, None]
        for layer in self.hidden:
            values = layer(values).relu()
            if self.training:  # one mask for all members, since drawing it takes as long as the layer
                values = dropout(values, self.dropout, (1, *values.shape[1:]))
        outputs = self._by_own_head(values)
        if self.linear is not None:
            outputs = outputs + (inputs @ self.linear[:-1] + self.linear[-1])
        if by_member:
            return outputs
        if not self.training:
            return outputs.mean(0)
        # Trained on their mean, the members would make up for each other's errors instead of averaging them out.
        chosen = torch.randint(members, (1, len(inputs), 1), device=inputs.device)
        return (outputs * (torch.arange(members, device=inputs.device).view(-1, 1, 1) == chosen)).sum(0)

    def _by_own_head(self, values: Tensor) -> Tensor:
        """Puts each member's values through its own part of `head`. A hooked or replaced head is called whole."""
        members = self.scales.num_embeddings
        if is_plain(self.head, nn.Linear):
            weights = self.head.weight.view(members, self.output_size, -1)
            return values @ weights.mT + self.head.bias.view(members, 1, -1)
        by_every_head = self.head(values).unflatten(-1, (members, self.output_size))
        return by_every_head.diagonal(dim1=0, dim2=2).permute(2, 0, 1)


class _PiecewiseLinear(nn.Module):
    """Embeds each number on a line of its own, which training bends at the number's quantiles."""

    places: Tensor
    starts: Tensor
    steepness: Tensor
    means: Tensor

    def __init__(self, places: Sequence[int], quantiles: Sequence[Sequence[float]], size: int) -> None:
        super().__init__()
        bins = max(map(len, quantiles)) - 1
        edges = torch.tensor([[*points, *[points[-1]] * (bins + 1 - len(points))] for points in quantiles])
        widths, counts = edges.diff(), torch.tensor([[len(points) - 1] for points in quantiles])
        self.register_buffer("places", torch.tensor(places))
        self.register_buffer("starts", edges[:, :-1].clone())
        self.register_buffer("steepness", torch.where(widths > 1e-6, 1 / widths, 0))
        self.register_buffer("means", (1 - (torch.arange(bins) + 0.5) / counts) * (self.steepness > 0))
        self.slopes = nn.Embedding.from_pretrained(
            torch.empty(len(places), size).uniform_(-1, 1), freeze=False
        )
        self.bends = nn.Embedding.from_pretrained(torch.zeros(len(places), bins * size), freeze=False)

    def forward(self, inputs: Tensor) -> Tensor:
        numbers = inputs.index_select(1, self.places)[:, :, None]
        # For each bin, the share of it that lies below the number.
        filled = ((numbers - self.starts) * self.steepness).clamp(0, 1) - self.means
        bends = torch.einsum("bnq,nqe->bne", filled, self.bends.weight.view(*self.starts.shape, -1))
        return (numbers * self.slopes.weight + _BEND * bends).flatten(1)


class _Flags(nn.Module):
    """Passes on the inputs that mark a category or a missing value, or sums their embeddings if they are many."""

    places: Tensor

    def __init__(self, places: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("places", torch.tensor(places))
        self.embedding = None
        if len(places) > _MOST_FLAGS:
            first = torch.randn(len(places), _MOST_FLAGS) / _MOST_FLAGS**0.5
            self.embedding = nn.Embedding.from_pretrained(first, freeze=False)

    def forward(self, inputs: Tensor) -> Tensor:
        flags = inputs.index_select(1, self.places)
        return flags if self.embedding is None else flags @ self.embedding.weight
