"""Everything that changes during training, by name. Resume, rollback and replay all load it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain.contracts import State, Stateful
from steadytrain.processes import Processes
from steadytrain.tensors import is_sharded, map_tensors, placed_like

log = logging.getLogger(__name__)


class Registry:
    """`shared` parts are the same in every process and load in the order given; `per_rank` parts differ."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        averages: Callable[[], Mapping[Tensor, Tensor]],
        shared: Mapping[str, Stateful],
        per_rank: Mapping[str, Stateful],
    ) -> None:
        self._model, self._optimizer, self._averages = model, optimizer, averages
        self._shared, self._per_rank = shared, per_rank

    def state_dict(self) -> State:
        """It aliases live tensors: copy it before the next step."""
        averages = self._averages()
        named = self._model.named_parameters(remove_duplicate=False) if averages else ()
        shared = {
            "model": self._model.state_dict(),
            # For the tools. The averager's own state holds the same tensors, so they are stored once.
            "averages": {name: averages[parameter] for name, parameter in named if parameter in averages},
            "optimizer": self._optimizer.state_dict(),
            **{name: part.state_dict() for name, part in self._shared.items()},
        }
        return {"shared": shared, "rank": {name: part.state_dict() for name, part in self._per_rank.items()}}

    def load_state_dict(self, state: State) -> None:
        """Leaves `state` untouched, and shares nothing with it. A missing per-rank part stays as it is."""
        shared = state["shared"]
        self.load_weights(shared["model"])
        self._optimizer.load_state_dict(_copied(shared["optimizer"]))
        for parameter, slots in self._optimizer.state.items():
            for name, value in slots.items():
                if is_sharded(parameter) and isinstance(value, Tensor) and value.shape == parameter.shape:
                    slots[name] = placed_like(value, parameter)
        for name, part in self._shared.items():
            if name in shared:  # a resume may have turned the recorder on
                part.load_state_dict(_copied(shared[name]))
        for name, value in state["rank"].items():
            if name in self._per_rank:
                self._per_rank[name].load_state_dict(_copied(value))

    def load_weights(self, weights: State) -> None:
        placed = weights.copy()
        for name, current in self._model.state_dict().items():
            if name in placed and is_sharded(current):
                placed[name] = placed_like(placed[name], current)
        self._model.load_state_dict(placed)


def _copied(state: Any) -> Any:
    return map_tensors(torch.clone, state)


def own_part(saved: State, processes: Processes) -> State:
    """This process's view of a state from disk."""
    ranks = saved["ranks"]
    if len(ranks) == processes.count:
        return {"shared": saved["shared"], "rank": ranks[processes.rank]}
    log.warning(
        "Saved by %d processes and loaded by %d: the weights, optimizer state and data position are the same, "
        "but random draws and carried hidden state are not, so this is not bit-exact.",
        len(ranks),
        processes.count,
    )
    return {"shared": saved["shared"], "rank": {"stream": ranks[0]["stream"]}}
