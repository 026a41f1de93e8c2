"""The adaptive softmax.

Grave, Joulin, Cissé, Grangier and Jégou, "Efficient softmax approximation for GPUs", 2017.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from steadytrain.errors import UsageError
from steadytrain.kernels.linear import linear
from steadytrain.kernels.output_loss import TokenLosses, output_loss

_Layer = tuple[Tensor, Tensor]  # a weight and a bias
_LOGITS_AT_ONCE = 2**22


class AdaptiveSoftmax(nn.Linear):
    """An output layer that chooses among the common tokens and a few clusters of rare ones, then within a cluster.

    Each token keeps a whole row of `weight`, so the layer can be tied to an embedding.
    """

    order: Tensor  # the tokens, from the commonest
    ranks: Tensor  # each token's place in `order`

    def __init__(self, width: int, token_counts: Tensor, cutoffs: Sequence[int]) -> None:
        super().__init__(width, len(token_counts))
        self._edges = [0, *cutoffs, len(token_counts)]
        self._sizes = [stop - start for start, stop in pairwise(self._edges)]
        if not cutoffs or min(self._sizes) < 1:
            raise UsageError(
                f"model.adaptive_cutoffs must be rising numbers, above 0 and below the vocabulary's size, "
                f"{len(token_counts):,}, not {list(cutoffs)}."
            )
        self.register_buffer("order", token_counts.argsort(descending=True, stable=True))
        self.register_buffer("ranks", self.order.argsort())
        self.clusters = nn.Embedding.from_pretrained(torch.zeros(len(cutoffs), width), freeze=False)

    def forward(self, input: Tensor) -> Tensor:
        """Returns every token's log-probability. That saves no work over a plain softmax; `token_losses` does."""
        return self._by_rank(input, self._layers()).index_select(-1, self.ranks)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> TokenLosses:
        """Returns `TokenLosses.of(self(hidden), targets)`, scoring each row against only its target's cluster."""
        first, *clusters = layers = self._layers()
        ranks = torch.where(targets >= 0, self.ranks[targets.clamp(min=0)], targets)
        choices, within = ranks, []
        for at, (cluster, (start, stop)) in enumerate(zip(clusters, pairwise(self._edges[1:]), strict=True)):
            if len(rows := ((ranks >= start) & (ranks < stop)).nonzero()[:, 0]):
                choices = choices.index_fill(0, rows, self._sizes[0] + at)
                within.append((rows, output_loss(hidden[rows], *cluster, ranks[rows] - start)))
        objective, losses, likeliest = output_loss(hidden, *first, choices)
        for rows, part in within:
            objective, losses = objective + part.objective, losses.index_add(0, rows, part.losses)
        with torch.no_grad():  # a common token that beats every cluster also beats each of their members
            undecided = (likeliest >= self._sizes[0]).nonzero()[:, 0]
            at_once = max(1, _LOGITS_AT_ONCE // self.out_features)
            for start in range(0, len(undecided), at_once):
                rows = undecided[start : start + at_once]
                likeliest = likeliest.index_copy(0, rows, self._by_rank(hidden[rows], layers).max(1).indices)
        return TokenLosses(objective, losses, self.order[likeliest])

    def _layers(self) -> list[_Layer]:
        """Returns the weight and bias of the first choice, and then those of each cluster.

        A cluster's bias is the logsumexp of its members', so without its weight it is as likely as they are together.
        """
        (weight, bias), *clusters = zip(
            self.weight.index_select(0, self.order).split(self._sizes),
            self.bias.index_select(0, self.order).split(self._sizes),
            strict=True,
        )
        cluster_biases = torch.stack([member_biases.logsumexp(0) for _, member_biases in clusters])
        return [(torch.cat([weight, self.clusters.weight]), torch.cat([bias, cluster_biases])), *clusters]

    def _by_rank(self, hidden: Tensor, layers: list[_Layer]) -> Tensor:
        first, *clusters = (linear(hidden, *layer).float().log_softmax(-1) for layer in layers)
        common, *chances = first.split([self._sizes[0], *[1] * len(clusters)], -1)
        return torch.cat([common, *map(torch.add, clusters, chances)], -1)
