"""A ridge or logistic regression, whose strength is chosen by cross-validation. `Tabular` starts from it."""

import math

import numpy as np
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 4
_STRENGTHS = [4.0**power for power in range(6, -2, -1)]


def fit_linear(inputs: Tensor, targets: Tensor, outputs: int, are_labels: bool) -> Tensor:
    """Returns (inputs + 1, outputs) weights, with the bias last. Integer targets are classes; NaN is missing."""
    inputs = F.pad(inputs, (0, 1), value=1.0).double()
    if targets.is_floating_point():
        targets = targets.reshape(len(inputs), 1, outputs).double().expand(-1, FOLDS + 1, -1)
    # Each fold has its own weights, and so have all rows together, which come last. They are fitted at once.
    is_held = (torch.arange(len(inputs)) % FOLDS)[:, None] == torch.arange(FOLDS + 1)

    def losses(weights: Tensor) -> Tensor:
        scores = (inputs @ weights).view(len(inputs), FOLDS + 1, outputs)
        if not targets.is_floating_point():
            return F.cross_entropy(scores.mT, targets[:, None].expand(-1, FOLDS + 1), reduction="none")
        known = targets.nan_to_num()
        terms = F.softplus(scores) - scores * known if are_labels else (scores - known).square() / 2
        return (terms * ~targets.isnan()).sum(2)

    def penalised(flat: np.ndarray, strength: float) -> tuple[float, np.ndarray]:
        weights = torch.tensor(flat).view(inputs.shape[1], -1).requires_grad_()
        with torch.enable_grad():
            total = ((losses(weights) * ~is_held).sum() + strength / 2 * weights[:-1].square().sum()) / len(
                inputs
            )
        return total.item(), torch.autograd.grad(total, weights)[0].flatten().numpy()

    best, least = torch.zeros(inputs.shape[1], (FOLDS + 1) * outputs, dtype=torch.float64), math.inf
    for strength in _STRENGTHS:
        found = scipy.optimize.minimize(
            penalised, best.flatten().numpy(), strength, "L-BFGS-B", jac=True, options={"maxiter": 40}
        )
        weights = torch.tensor(found.x).view_as(best)
        if (held_out := (losses(weights) * is_held).sum().item()) > 1.02 * least:
            break
        best, least = (weights, held_out) if held_out < least else (best, least)
    return best[:, -outputs:].float()
