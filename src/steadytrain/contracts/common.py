"""What every contract speaks of: state and scalars."""

from collections.abc import Mapping
from typing import Any, Protocol

State = dict[str, Any]
Scalars = Mapping[str, float]


class Stateful(Protocol):
    """State may hold tensors, numbers, strings, None, and lists, tuples and dicts of those."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> Any: ...
