"""Finds each sample's class, weight or group in a user's dataset, and chooses the classes of a model's outputs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from steadytrain.data.plain_samples import is_plain_tensors
from steadytrain.data.streams import note_place
from steadytrain.errors import UsageError, suggest
from steadytrain.hardware.randomness import derive_seed, generators_preserved, seed_host
from steadytrain.state.holders import attributes_of

log = logging.getLogger(__name__)


def class_labels(dataset: Any, target_key: str | None = None) -> np.ndarray | None:
    """Returns each sample's class, or None unless every target is a whole number or a name. It may read them all."""
    if isinstance(dataset, Subset):
        labels = class_labels(dataset.dataset, target_key)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    if is_plain_tensors(dataset):
        return _as_classes(dataset.tensors[-1], len(dataset)) if len(dataset.tensors) > 1 else None
    for name in ("targets", "labels"):  # `labels` may also be the names of the classes
        if (labels := _as_classes(getattr(dataset, name, ()), len(dataset))) is not None:
            return labels
    keys = (target_key, "target", "label", "labels")
    with generators_preserved():
        if _class_of(dataset, 0, keys) is None:
            return None
        log.info(
            "Data: reading every sample for its class. A `targets` attribute on the dataset spares this."
        )
        return _as_classes([_class_of(dataset, index, keys) for index in range(len(dataset))], len(dataset))


def values_by_sample(dataset: Any, name: str, setting: str) -> list[Any]:
    """Returns each sample's value of `name`: a column, an attribute or a field. Errors name the `setting`."""
    if isinstance(dataset, Subset) and not hasattr(dataset, name):
        values = values_by_sample(dataset.dataset, name, setting)
        return [values[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, name):
        return [value for part in dataset.datasets for value in values_by_sample(part, name, setting)]
    if name in getattr(dataset, "column_names", ()):
        return list(dataset.with_format(None)[name][:])
    with generators_preserved():
        if hasattr(dataset, name):
            found = getattr(dataset, name)
        elif isinstance(first := dataset[0], Mapping) and name in first:
            found = [dataset[index][name] for index in range(len(dataset))]
        else:
            known = [*attributes_of(dataset), *(first if isinstance(first, Mapping) else ())]
            raise UsageError(
                f"{setting}: data.train has no attribute or field '{name}'. {suggest(name, map(str, known))}"
            )
    if isinstance(found, str | Mapping) or not hasattr(found, "__len__") or len(found) != len(dataset):
        raise UsageError(
            f"{setting}: '{name}' must be a list or an array, with a value for each of the {len(dataset):,} samples."
        )
    return [value.tolist() if isinstance(value, Tensor | np.number) else value for value in found]


def sample_weights(dataset: Any) -> Any:
    """Returns a dataset's `weights` attribute, also through a `Subset`, or None if it has none."""
    if isinstance(dataset, Subset) and not hasattr(dataset, "weights"):
        weights = sample_weights(dataset.dataset)
        return None if weights is None else np.asarray(weights)[np.asarray(dataset.indices)]
    return getattr(dataset, "weights", None)


def _as_classes(values: Any, size: int) -> np.ndarray | None:
    try:
        labels = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    except (ValueError, TypeError):  # ragged, as boxes are
        return None
    fits = labels.shape == (size,) and labels.dtype.kind in "biuU"
    return labels if fits and len(np.unique(labels)) < size else None  # if all differ, they are indices


def _class_of(dataset: Any, index: int, keys: Sequence[Any]) -> int | str | None:
    seed_host(derive_seed("class", index))
    try:
        sample = dataset[index]
    except Exception as error:
        note_place(error, "train", f"sample {index}")
        raise
    if isinstance(sample, Mapping):
        target = next((sample[key] for key in keys if key in sample), None)
    else:
        target = sample[-1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    target = target.item() if isinstance(target, Tensor | np.ndarray) and not target.ndim else target
    return int(target) if isinstance(target, Integral) else target if isinstance(target, str) else None


def classes_to_use(found: list[str], trained: list[str], key: Callable[[str], str] = str) -> list[str]:
    """Returns the classes that the initial weights were `trained` on if they cover those `found`, or else `found`.

    Each output then keeps its meaning. Names are compared by their `key`.
    """
    if set(map(key, found)) <= set(map(key, trained)):
        return trained
    if trained:
        log.warning(
            "Data: the first weights had other classes (%s). For a new head, name the old one in init_skip.",
            ", ".join(trained[:10]),
        )
    return found
