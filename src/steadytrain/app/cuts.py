"""Gives datasets that cut one table at random the same cut, so that no held-out sample is also trained on.

Splits are built one after another, so each draws other numbers, which is right for one that makes up its data. One
that cuts a table shows itself when it is built from the seed itself: its samples differ from those of the other splits,
though it holds a `Subset`, or has drawn just as much as one of them.
"""

import io
import logging
import pickle
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from hydra.utils import instantiate
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from steadytrain.app import live
from steadytrain.app.components import Config, entries
from steadytrain.data import Datasets
from steadytrain.randomness import Generators, generators_preserved, seed_everything
from steadytrain.tensors import map_tensors

log = logging.getLogger(__name__)


def settle_splits(data: Any, config: Config) -> None:
    """Call it once `data` is built, while the generators are as that left them."""
    if isinstance(data, Datasets):
        data.target_key = live.described(config["task"]).get("target_key")
        _share_cuts(data, config["data"], config["seed"])


def _share_cuts(data: Datasets, node: Config, seed: int) -> None:
    nodes = {name: node.get(name) for name in ("train", "valid", "test")}
    nodes |= {f"valid_sets.{name}": one for name, one in entries(node, "valid_sets").items()}
    nodes = {key: one for key, one in nodes.items() if isinstance(one, dict) and live.content_of(one) is None}
    held_out, after_all = [key for key in nodes if key != "train"], _position()

    @cache
    def from_the_seed(key: str) -> tuple[Any, Any]:
        seed_everything(seed)
        return instantiate(nodes[key], _convert_="all"), _position()

    def cuts(key: str) -> bool:
        dataset, end = from_the_seed(key)
        if end == start:
            return False
        others = [from_the_seed(other) for other in held_out if other != key]
        beginning = _beginning(dataset)
        if beginning and beginning in map(_beginning, [data.train, *(other for other, _ in others)]):
            return False
        if beginning and (
            any(isinstance(one, Subset) for one in (dataset, *getattr(dataset, "__dict__", {}).values()))
            or end in (position for _, position in others)
            or ("train" in nodes and end == from_the_seed("train")[1])
        ):
            return True
        log.warning(
            "data.%s draws random numbers while it is built, and may not get those that the other splits get. If they "
            "cut one table, training samples are in it: cut with a generator that has a fixed seed.",
            key,
        )
        return False

    with generators_preserved():
        seed_everything(seed)
        start = _position()
        cutting = [] if start == after_all else list(filter(cuts, held_out))
    for key in cutting:
        log.info(
            "data.%s seems to cut a table at random, so it draws the same numbers as the other splits.", key
        )
        if key.startswith("valid_sets."):
            data.valid_sets = {**(data.valid_sets or {}), key.partition(".")[2]: from_the_seed(key)[0]}
        else:
            setattr(data, key, from_the_seed(key)[0])


def _position() -> Any:
    return map_tensors(lambda tensor: tensor.numpy().tobytes(), Generators().state_dict())


class _Collector(pickle.Pickler):
    """Finds the arrays in any object, such as a graph or an image."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[str] = []

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor | np.ndarray):
            self.found.append(repr((value.to_dense() if isinstance(value, Tensor) else value).tolist()))
            return "an array"
        if isinstance(value, bytes | str | float | int):
            self.found.append(repr(value))
        return None


def _beginning(dataset: Any) -> tuple[str, str] | None:
    """The largest field in which its first two samples differ, if it shows one."""
    if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__len__") or len(dataset) < 2:
        return None
    seed_everything(0)
    first, second = _Collector(), _Collector()
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        first.dump(dataset[0])
        second.dump(dataset[1])
    pairs = (pair for pair in zip(first.found, second.found, strict=False) if pair[0] != pair[1])
    return max(pairs, key=lambda pair: len(pair[0]), default=None)
