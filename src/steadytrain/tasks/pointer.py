"""The neural cache pointer.

Grave, Joulin and Usunier, "Improving Neural Language Models with a Continuous Cache", 2017.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_TOKENS_AT_ONCE = 512
_SCORES_AT_ONCE = 2**23
_SHARES = [hundredths / 100 for hundredths in range(100)]


class Reading(NamedTuple):
    """A model's hidden states and losses on a text, with a row for each token, in the text's order."""

    hidden: Tensor  # the input of the output layer, from which the token was predicted
    targets: Tensor
    losses: Tensor


class Pointer(NamedTuple):
    """Mixes the model's prediction with a vote of the recent tokens, weighted by the likeness of hidden states."""

    window: int  # tokens that vote
    theta: float  # how sharply likeness counts
    share: float  # the vote's part of the mixture; lambda in the paper

    def loss(self, reading: Reading) -> float:
        """Returns the mixture's mean loss per token on the text."""
        return _mixed_loss(reading, _votes(reading, self.window, [self.theta])[0], self.share)


def best_pointer(reading: Reading, window: int, theta: float | None, share: float | None) -> Pointer:
    """Returns the pointer with the lowest loss on this text. `theta` and `share` are searched if they are None."""
    # Likeness is a dot product, so the thetas worth trying follow from the states' length.
    unit = 1 / max(reading.hidden.square().sum(1).mean().item(), 1e-12)
    thetas = [float(f"{unit * 2 ** (at / 2):.3g}") for at in range(17)] if theta is None else [theta]
    shares = _SHARES if share is None else [share]
    losses = {
        Pointer(window, theta, share): _mixed_loss(reading, votes, share)
        for theta, votes in zip(thetas, _votes(reading, window, thetas), strict=True)
        for share in shares
    }
    return min(losses, key=losses.__getitem__)


def _votes(reading: Reading, window: int, thetas: Sequence[float]) -> Tensor:
    """Returns, for each theta, the probability that the vote gives each token.

    The first token has no voters, and keeps the model's probability.
    """
    hidden, targets, losses = reading
    votes = losses.neg().exp().repeat(len(thetas), 1)
    rows = max(1, min(_TOKENS_AT_ONCE, _SCORES_AT_ONCE // min(window, len(targets))))
    for start in range(1, len(targets), rows):
        stop, first = min(start + rows, len(targets)), max(0, start - window)
        ages = torch.arange(start, stop)[:, None] - torch.arange(first, stop)
        barred, agrees = (ages < 1) | (ages > window), targets[start:stop, None] == targets[first:stop]
        likeness = hidden[start:stop] @ hidden[first:stop].T
        for at, theta in enumerate(thetas):
            weights = (theta * likeness).masked_fill_(barred, -torch.inf).softmax(1)
            votes[at, start:stop] = (weights * agrees).sum(1)
    return votes


def _mixed_loss(reading: Reading, votes: Tensor, share: float) -> float:
    logs = torch.tensor([1 - share, share], dtype=torch.float64).log()
    return -torch.logaddexp(logs[0] - reading.losses.double(), logs[1] + votes.double().log()).mean().item()
