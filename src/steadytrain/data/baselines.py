"""The scores of a model that knows only the training targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steadytrain.contracts import Baseline
from steadytrain.contracts.settings import as_tag_name


def baseline_of(training: np.ndarray, scored: np.ndarray, facts: Mapping[str, Any]) -> Baseline:
    """Returns the score on the `scored` targets of always predicting the commonest or mean `training` target.

    The data's `facts` say whether the targets are classes, labels or numbers. Of several targets, a missing one is
    NaN.
    """
    if "class_names" in facts:
        return Baseline(
            "the commonest class", {"accuracy": float((scored == np.bincount(training).argmax()).mean())}
        )
    means = np.nanmean(training, 0, np.float64)
    if "label_names" in facts:
        is_right = (scored == (means > 0.5))[~np.isnan(scored)]
        return Baseline("each label's commoner value", {"accuracy": float(is_right.mean())})
    names = [f"{as_tag_name(name)}/rmse" for name in facts.get("target_names", ())] or ["rmse"]
    errors = np.atleast_1d(np.nanmean((scored - means) ** 2, 0) ** 0.5)
    return Baseline("the training mean", dict(zip(names, errors.tolist(), strict=True)))
