"""Which samples are held out, and how often training draws each of the others."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from steadytrain.data.streams import Order, generator
from steadytrain.errors import UsageError
from steadytrain.values import Fraction, Natural, Rule

log = logging.getLogger(__name__)

Folds = Annotated[int, Rule(lambda value: value >= 2, "at least 2")]
# Gives each sample's class, if there are classes. They may be slow to find.
Labels = Callable[[], np.ndarray | None]


@dataclass(kw_only=True)
class Splitting:
    """The settings that datasets, tables and image folders share. docs/data.md explains them."""

    valid_fraction: Fraction | None = None
    folds: Folds | None = None
    fold: Natural | None = None
    split_seed: Natural | None = None
    sampler: Literal["balanced", "weighted", "weights"] | None = None

    def _cut(
        self, size: int, labels: Labels, has_valid: bool, usual_fraction: float = 0.0
    ) -> dict[str, np.ndarray]:
        """The indices of "train" and "valid", in order; or nothing, if all the samples are for training."""
        self._check_cut(has_valid)
        fraction = usual_fraction if self.valid_fraction is None else self.valid_fraction
        if has_valid or not (fraction or self.folds):
            return {}
        order, classes = generator(self.split_seed or 0, "split").permutation(size), labels()
        if classes is not None:  # dealt out class by class, each gets its share to within one sample
            order = order[np.argsort(classes[order], kind="stable")]
        if self.folds:
            is_held = np.arange(size) % self.folds == (self.fold or 0)
        else:
            is_held = np.diff(np.floor(np.arange(size + 1) * fraction + 0.5)) > 0
            if classes is not None:  # a class must not lose its only sample
                _, inverse, counts = np.unique(classes[order], return_inverse=True, return_counts=True)
                is_held &= counts[inverse] > 1
        if is_held.all() or not is_held.any() or size < (self.folds or 0):
            key = "data.folds" if self.folds else "data.valid_fraction"
            raise UsageError(
                f"Too little data: {size} samples leave one side of the split empty. Change {key}."
            )
        how = f"fold {self.fold or 0} of {self.folds}" if self.folds else f"a fraction of {fraction:g}"
        stratified = "" if classes is None else ", stratified by class"
        log.info(
            "Data: %s of %s samples are held out: %s%s.", f"{is_held.sum():,}", f"{size:,}", how, stratified
        )
        return {"train": np.sort(order[~is_held]), "valid": np.sort(order[is_held])}

    def _check_cut(self, has_valid: bool) -> None:
        if self.folds and self.valid_fraction is not None:
            raise UsageError("data.folds and data.valid_fraction exclude each other. Keep one.")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise UsageError(
                f"data.fold counts from 0, so {self.fold} needs data.folds of at least {max(2, self.fold + 1)}."
            )
        given = [key for key in ("valid_fraction", "folds", "split_seed") if getattr(self, key)]
        if has_valid and given:
            raise UsageError(
                f"data.{given[0]} would have no effect: the data has a validation set of its own."
            )

    def _training_order(
        self,
        size: int,
        rows: np.ndarray | None,
        labels: Labels,
        weights: Any,
        seed: int,
        shuffle: bool = True,
    ) -> Order:
        """Of `rows` among `size` samples, or of all. `labels` and `weights` are of all."""
        if self.sampler is None:
            return Order(size, rows, seed if shuffle else None)
        if not shuffle:
            raise UsageError("data.sampler draws at random, so it needs data.shuffle=true.")
        chosen = slice(None) if rows is None else rows
        if self.sampler != "balanced":
            return Order(size, rows, seed, _checked(weights, size, chosen))
        if (classes := labels()) is None:
            raise UsageError(
                "data.sampler=balanced needs a class for each sample, as in a dataset's `targets` attribute. "
                "For weights, use data.sampler=weighted."
            )
        _, inverse, counts = np.unique(classes[chosen], return_inverse=True, return_counts=True)
        return Order(size, rows, seed, 1 / counts[inverse])


def _checked(weights: Any, size: int, chosen: Any) -> np.ndarray:
    if weights is None:
        raise UsageError(
            "data.sampler=weighted needs a dataset's `weights` attribute, or a table's data.weights."
        )
    weights = np.asarray(weights, np.float64)
    if weights.shape != (size,):
        raise UsageError(
            f"data.sampler needs one weight for each of the {size} samples, not {weights.shape}."
        )
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UsageError(
            f"data.sampler: sample {wrong[0]} has a weight of {weights[wrong[0]]}, not 0 or more."
        )
    if not weights[chosen].any():
        raise UsageError("data.sampler: every training sample has a weight of 0.")
    return weights[chosen]
