"""A dataset's samples for `check` to compare, whatever random numbers it draws."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import default_convert

from steadytrain.randomness import derive_seed, seed_host
from steadytrain.tensors import tensors_in

_TRIED, _SEEDS = 32, 8


def plain_samples_of(dataset: Any, indices: Sequence[int], own_seed: int) -> Iterator[tuple[int, Any]]:
    """All draw the same random numbers, so that one augmentation makes the same of equal samples.

    A dataset that makes its samples up from those numbers would repeat itself, and so draws its own.
    """
    first, draws = indices[:_TRIED], is_random(dataset)
    is_made_up = draws and len({_shown(dataset, index, 0) for index in first}) < len(first)
    for index in indices:
        if draws:
            seed_host(derive_seed(own_seed, index) if is_made_up else 0)
        yield index, dataset[index]


def is_random(dataset: Any) -> bool:
    """With several seeds, since two may well agree on a flip."""
    return len({_shown(dataset, 0, seed) for seed in range(_SEEDS)}) > 1


def _shown(dataset: Any, index: int, seed: int) -> str:
    seed_host(seed)
    return repr([one.tolist() for one in tensors_in(default_convert(dataset[index]))])
