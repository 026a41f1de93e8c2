"""Gives each sample the random numbers of its own seed, at next to no cost to a dataset that draws none."""

import logging
import random
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np
import torch

from steadytrain.hardware.randomness import HOST_GENERATORS

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Seed = Callable[[int], None]

# The ways to use a generator and leave it as it was: saving its state, `fork_rng` and `torch.initial_seed`.
_WAYS_IN: dict[str, tuple[Any, str]] = {
    "python": (random, "getstate"),
    "numpy": (np.random, "get_state"),
    "torch": (torch.random, "default_generator"),
}


class SampleSeeds:
    """Seeds only the generators that a dataset has been seen to use. If it uses another, the batch is read again."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._marks: dict[str, Any] = {}  # where the unused generators stood, to see whether they move
        self._is_first = True

    def read(self, batch: Callable[[Seed | None], Result]) -> Result:
        """Returns `batch(seed)`, and leaves the global generators as they were. `batch` may be called again.

        Unless `seed` is None, `batch` must call it with each sample's seed before it reads that sample.
        """
        if self._is_first:  # so a dataset that draws for most samples never has one read twice
            self._is_first = False
            return self._watch(batch, self._seed_all, restored=HOST_GENERATORS)
        while True:
            seeded = len(self._used)
            try:
                result = self._watch(batch, self._seed_used if seeded else None, restored=self._used)
            except Exception:
                if len(self._used) == seeded:  # otherwise unseeded numbers may have caused the error
                    raise
            else:
                if len(self._used) == seeded:
                    return result
            log.info("Data: a dataset has begun to draw random numbers, so one batch is read again, seeded.")

    def _watch(
        self, batch: Callable[[Seed | None], Result], seed: Seed | None, restored: Collection[str]
    ) -> Result:
        """Reads the batch, and adds each generator that it uses to `_used`."""
        saved, originals, self._marks = {}, [], {}
        for name, generator in HOST_GENERATORS.items():
            saved[name] = generator.save()
            if name not in self._used:
                self._marks[name] = saved[name].mark
                owner, attribute = _WAYS_IN[name]
                originals.append((owner, attribute, original := getattr(owner, attribute)))
                setattr(owner, attribute, _Watched(original, name, self._used))
        try:
            return batch(seed)
        finally:
            for owner, attribute, original in originals:
                setattr(owner, attribute, original)
            self._note_moves()
            for name in restored:
                HOST_GENERATORS[name].restore(saved[name])

    def _note_moves(self) -> None:
        for name, mark in self._marks.items():
            if HOST_GENERATORS[name].mark() != mark:
                self._used.add(name)

    def _seed_used(self, seed: int) -> None:
        for name in self._used:
            HOST_GENERATORS[name].seed(seed)

    def _seed_all(self, seed: int) -> None:
        self._note_moves()
        for name, generator in HOST_GENERATORS.items():
            generator.seed(seed)
            self._marks[name] = generator.mark()


class _Watched:
    """Stands in for one of `_WAYS_IN` while a batch is read, and notes any use of it."""

    def __init__(self, original: Any, name: str, used: set[str]) -> None:
        self._original, self._name, self._used = original, name, used

    def __getattr__(self, attribute: str) -> Any:
        self._used.add(self._name)
        return getattr(self._original, attribute)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._used.add(self._name)
        return self._original(*arguments, **options)
