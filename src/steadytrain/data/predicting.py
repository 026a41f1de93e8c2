"""What `steadytrain predict` asks of a run's data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable


class Unlabelled(NamedTuple):
    """A batch to predict."""

    inputs: Any  # a tensor, or a dict of the model's keyword arguments
    cells: dict[str, list[str]]  # by column: what the output repeats of each sample


@runtime_checkable
class Predictable(Protocol):
    """Data that can prepare new samples as it prepared those of the run."""

    def would_read(self, path: Path) -> bool:
        """Whether a new file there would change what is found in the data's folder."""

    def unlabelled(self, path: Path, encoding: str | None, decimal: str | None) -> Iterator[Unlabelled]:
        """In the order of the input, and without holding all of it."""
