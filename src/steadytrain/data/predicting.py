"""What `steadytrain predict` and `steadytrain export` ask of a run's data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn


class Unlabelled(NamedTuple):
    """A batch to predict."""

    inputs: Any  # a tensor, or a dict of the model's keyword arguments
    cells: dict[str, list[str]]  # by column: what the output repeats of each sample


class Intake(NamedTuple):
    """The data's preprocessing, for an export to carry, and some samples on which to check that."""

    module: nn.Module  # from `raw` to the model's input
    name: str  # of `raw`, in an ONNX file
    raw: Tensor
    free_axes: int  # so many of its first axes may have any size
    inputs: Tensor  # what `predict` gives the model for the same samples
    about: dict[str, Any]  # what a program must know to use the export
    # ONNX has strings, which torch lacks. There `text` is the input, and this gives the graph that turns it into `raw`.
    reading_graph: Callable[[], Any] | None = None
    text: np.ndarray | None = None


@runtime_checkable
class Predictable(Protocol):
    """Data that can prepare new samples as it prepared those of the run."""

    def would_read(self, path: Path) -> bool:
        """Whether a new file there would change what is found in the data's folder."""

    def unlabelled(self, path: Path, flags: Mapping[str, Any]) -> Iterator[Unlabelled]:
        """In the order of the input, and without holding all of it. `flags` are those that say how to read it."""

    def intake(self) -> Intake: ...
