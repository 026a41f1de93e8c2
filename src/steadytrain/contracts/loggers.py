"""Where scalars go."""

from typing import Protocol

from steadytrain.contracts.common import Scalars


class Sink(Protocol):
    """Takes one line of scalars, on the step or the epoch axis."""

    def write(self, axis: str, step: int, epoch: int, scalars: Scalars) -> None: ...
