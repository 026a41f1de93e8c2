"""Scores of a classifier that are not a mean over samples, and so need the whole split."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from steadytrain.files.tables import in_columns

_WIDEST_MATRIX = 24
_LONGEST_NAME = 24
_MISTAKES = 12


def macro_f1(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Returns the mean F1 over the classes that occur as a target or as a prediction."""
    right, wanted, predicted = _counts(targets, predictions)
    occurs = wanted + predicted > 0
    return float((2 * right[occurs] / (wanted + predicted)[occurs]).mean()) if occurs.any() else math.nan


def matthews_correlation(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Returns the Matthews correlation, in Gorodkin's form for many classes; 0 if either side has only one."""
    (right, wanted, predicted), total = _counts(targets, predictions), float(len(targets))
    spread = (total**2 - wanted @ wanted) * (total**2 - predicted @ predicted)
    return float((right.sum() * total - wanted @ predicted) / math.sqrt(spread)) if spread else 0.0


def _counts(targets: np.ndarray, predictions: np.ndarray) -> list[np.ndarray]:
    """Returns, for each class, how often it is predicted rightly, is the target, and is predicted."""
    classes = max(targets.max(initial=0), predictions.max(initial=0)) + 1
    sides = targets[targets == predictions], targets, predictions
    return [np.bincount(side, minlength=classes).astype(np.float64) for side in sides]


def auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Returns the chance that a positive sample outscores a negative one, with ties as half; NaN without both."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)) or np.isnan(scores).any():
        return math.nan
    below, not_above = negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")
    return float((below + not_above).mean() / (2 * len(negatives)))


def confusion_matrix(targets: np.ndarray, predictions: np.ndarray, names: Sequence[str] | None) -> str:
    """Returns the confusion matrix as text; or with many classes, a list of the commonest mistakes."""
    size = max(targets.max(initial=0) + 1, predictions.max(initial=0) + 1, len(names or ()))
    cells, counts = np.unique(targets * size + predictions, return_counts=True)
    name = partial(_name, names=names)

    if size > _WIDEST_MATRIX:
        wrong = [at for at in np.argsort(-counts, kind="stable") if cells[at] // size != cells[at] % size]
        rows = [["target", "predicted", "samples"]]
        rows += [
            [name(cells[at] // size), name(cells[at] % size), str(counts[at])]
            for at in wrong[:_WIDEST_MATRIX]
        ]
    else:
        matrix = np.bincount(cells, counts, size * size).astype(int).reshape(size, size)
        rows = [["target \\ predicted", *map(name, range(size))]]
        rows += [[name(target), *map(str, row)] for target, row in enumerate(matrix)]
    return in_columns(rows)


def worst_mistakes(
    samples: np.ndarray,
    labels: np.ndarray,
    surprises: np.ndarray,
    names: Sequence[str] | None,
    has_logits: bool,
) -> str:
    """Returns as text the wrongly classified samples whose target the model finds least likely.

    `labels` has each sample's target and prediction, and `surprises` minus their log-probabilities.
    """
    wrong = np.flatnonzero(labels[:, 0] != labels[:, 1])
    rows = [["sample", "target", "predicted", "confidence"]]
    for at in wrong[np.argsort(-surprises[wrong, 0], kind="stable")[:_MISTAKES]]:
        target, predicted = (_name(label, names) for label in labels[at])
        rows.append([str(samples[at]), target, predicted, f"{math.exp(-surprises[at, 1]):.3f}"])
    return in_columns(row if has_logits else row[:-1] for row in rows)


def _name(index: int, names: Sequence[str] | None) -> str:
    return " ".join(str(names[index] if names and index < len(names) else index).split())[:_LONGEST_NAME]
