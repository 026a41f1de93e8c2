"""What every contract speaks of: state and scalars."""

from collections.abc import Mapping
from typing import Any, Protocol

State = dict[str, Any]
Scalars = Mapping[str, float]


class Stateful(Protocol):
    """State may hold tensors, NumPy values, numbers, text and paths, in lists, tuples, dicts, sets and deques."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> Any: ...
