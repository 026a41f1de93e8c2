"""The types that all contracts share: saved state, and scalars by tag."""

from collections.abc import Mapping
from typing import Any, Protocol

State = dict[str, Any]
Scalars = Mapping[str, float]


class Stateful(Protocol):
    """An object whose state goes into checkpoints.

    A state may hold tensors, NumPy values, numbers, text and paths, in lists, tuples, dicts, sets and deques.
    """

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> Any: ...
