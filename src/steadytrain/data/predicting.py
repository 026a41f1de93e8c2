"""What `steadytrain predict` and `steadytrain export` ask of a run's data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn


class Unlabelled(NamedTuple):
    """A batch of new samples, without targets, for `steadytrain predict`."""

    inputs: Any  # a tensor, or a dict of the model's keyword arguments
    cells: dict[str, list[str]]  # by column: what the output repeats of each sample


class Intake(NamedTuple):
    """The data's preprocessing, for an export to carry, and some samples on which to check that."""

    module: nn.Module  # from `raw` to the model's input
    name: str  # of `raw`, in an ONNX file
    raw: Tensor
    free_axes: int  # how many of the leading axes of `raw` may have any size
    inputs: Tensor  # what `predict` gives the model for the same samples
    about: dict[str, Any]  # what a program must know to use the export
    # ONNX has strings, which torch lacks. There `text` is the input, and this gives the graph that turns it into `raw`.
    reading_graph: Callable[[], Any] | None = None
    text: np.ndarray | None = None


@runtime_checkable
class Predictable(Protocol):
    """Data that can prepare new samples as it prepared those of the run."""

    def would_read(self, path: Path) -> bool:
        """Returns whether a new file at this path would change what is found in the data's folder."""

    def unlabelled(self, path: Path, flags: Mapping[str, Any]) -> Iterator[Unlabelled]:
        """Yields batches of the samples at `path`, in order, without holding all. `flags` say how to read them."""

    def intake(self) -> Intake:
        """Returns the preprocessing that an export puts in front of the model."""
