"""Multi-label classification, where a sample may have any number of labels. An unknown label is NaN and ignored."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steadytrain.contracts import Output
from steadytrain.contracts.settings import as_tag_name
from steadytrain.tasks import scores


def loss_of_labels(logits: Tensor, target: Tensor, smoothing: float) -> Output:
    """Returns the binary cross-entropy, as a mean over the known labels."""
    is_known, target = ~target.isnan(), target.nan_to_num()

    def summed(wanted: Tensor) -> Tensor:
        terms = F.binary_cross_entropy_with_logits(logits.float(), wanted, reduction="none")
        return (terms * is_known).sum(1)

    smoothed = summed(target + smoothing * (0.5 - target)).sum() if smoothing else None
    return Output(summed(target), is_known.sum(), smoothed)


def add_accuracy(output: Output, logits: Tensor, target: Tensor) -> Output:
    """Adds the accuracy over the known labels to the output, with the arrays to keep, and returns the output."""
    output.metrics = {"accuracy": ((logits > 0) == target).sum(1), **output.metrics}
    output.metric_counts = {"accuracy": (~target.isnan()).sum(), **output.metric_counts}
    output.arrays = {"logits": logits, "target": target, "prediction": (logits > 0).long()}
    if not torch.is_grad_enabled():
        output.arrays["_by_label"] = torch.stack([target, logits.float()], 1)
    return output


def summary_of_labels(by_label: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Returns each label's AUROC, and the mean AUROC and F1 over the labels for which they are defined."""
    aurocs, f1s = {}, []
    for name, (targets, logits) in zip(names, by_label.T, strict=True):
        wanted, logits = targets[~np.isnan(targets)] == 1, logits[~np.isnan(targets)]
        if not math.isnan(auroc := scores.auroc(wanted, logits)):
            aurocs[f"{as_tag_name(name)}/auroc"] = auroc
        if either := wanted.sum() + (logits > 0).sum():
            f1s.append(2 * (wanted & (logits > 0)).sum() / either)
    means = {"auroc": list(aurocs.values()), "macro_f1": f1s}
    return {name: float(np.mean(values)) if values else math.nan for name, values in means.items()} | aurocs
