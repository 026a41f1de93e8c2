"""Gathers all that changes during training into one state. Resume, rollback and replay all load such a state.

In memory a state is {"shared": ..., "rank": ...}: what is the same in every process, and what is this process's own.
A checkpoint has "ranks" instead, a list with an entry for each process. The keys are part of the disk format.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.contracts import Data, State, Stateful, Task
from steadytrain.hardware.processes import Processes
from steadytrain.state import modes
from steadytrain.state.attributes import Attributes
from steadytrain.state.modules import Buffers, Flags, load_weights
from steadytrain.state.packing import copied, pack, paths_on_device, put_on_device
from steadytrain.state.progress import Progress, Timing
from steadytrain.state.snapshot import Roots

log = logging.getLogger(__name__)

_OPTIMIZER_KEYS = ("optimizer", "hyperparameters", "scheduler", "optimizers")
_HOST = torch.device("cpu")
# A resume on another number of processes takes only these parts of "rank", from the first process's.
_FOR_ANY_COUNT = ("stream", "attributes", "on_device")


@dataclass
class TrainState:
    """Names the parts of a run that have state, and saves and loads them as one."""

    progress: Progress
    timing: Timing
    model: nn.Module
    optimizers: Stateful  # saved directly in "shared", under `_OPTIMIZER_KEYS`
    attributes: Attributes  # what training has changed in users' objects
    averages: Callable[[], Mapping[Tensor, Tensor]]  # gives each averaged parameter's average
    shared: Mapping[str, Stateful]  # the same in every process
    per_rank: Mapping[str, Stateful]  # each process has its own
    device: torch.device

    def __post_init__(self) -> None:
        self.shared = {"progress": self.progress, "timing": self.timing, **self.shared}
        self._beside_weights: dict[str, Stateful] = {
            "flags": Flags(self.model),
            "buffers": Buffers(self.model),
        }

    def state_dict(self) -> State:
        """Returns the state, packed for `torch.save`. It aliases live tensors, so copy it before the next step."""
        averages = self.averages()
        named = self.model.named_parameters(remove_duplicate=False) if averages else ()
        shared = {
            "model": self.model.state_dict(),
            # For the tools. The averager's own state holds the same tensors, so they are stored once.
            "averages": {name: averages[parameter] for name, parameter in named if parameter in averages},
            **self.optimizers.state_dict(),
            **{name: part.state_dict() for name, part in {**self._beside_weights, **self.shared}.items()},
        }
        rank = {
            name: part.state_dict() for name, part in {**self.per_rank, "attributes": self.attributes}.items()
        }
        return {"shared": _packed(shared, self.device), "rank": _packed(rank, self.device)}

    def load_state_dict(self, state: State) -> None:
        """Loads a state, which it neither changes nor aliases. A part that the state lacks stays as it is."""
        shared = state["shared"]
        # The order matters, since each of these four may overwrite what the one before has set.
        # 1. Train and eval modes. A user's `train` method may change weights and attributes.
        _deal_out(shared, {"flags": self._beside_weights["flags"]}, _HOST)
        # 2. Attributes. They may add the buffers and layers that the model has grown in training.
        _deal_out({"attributes": {}} | state["rank"], {"attributes": self.attributes}, self.device)
        # 3. The modes again, for those new layers, and the buffers.
        _deal_out(shared, self._beside_weights, _HOST)
        # 4. Each part's own `state_dict`, which has the last word.
        load_weights(self.model, _with_extra_state_placed(shared["model"], shared, self.model, self.device))
        self.optimizers.load_state_dict({key: copied(shared.get(key)) for key in _OPTIMIZER_KEYS})
        _deal_out(shared, self.shared, self.device)
        _deal_out(state["rank"], self.per_rank, self.device)


def _packed(parts: State, device: torch.device) -> State:
    """Packs each part. Off the CPU it also notes which tensors are on the device, for loading to put them back."""
    packed = {name: pack(part, f"The state of {name}") for name, part in parts.items()}
    if device.type == "cpu":
        return packed
    # torch itself places weights and an optimizer's state.
    ours = packed.keys() - {"model", "averages", "buffers", *_OPTIMIZER_KEYS}
    unplaced = {name: packed[name] for name in sorted(ours)}
    unplaced["model"] = _extra_state(packed.get("model", {}))
    on_device = {name: paths for name, part in unplaced.items() if (paths := paths_on_device(part))}
    return packed | {"on_device": on_device}


def _deal_out(saved: State, parts: Mapping[str, Stateful], device: torch.device) -> None:
    """Gives each part a copy of its own saved state, if there is one."""
    for name, part in parts.items():
        if name in saved:
            part.load_state_dict(copied(_placed(saved[name], name, saved, part.state_dict, device)))


def _placed(state: Any, name: str, saved: State, present: Callable[[], Any], device: torch.device) -> Any:
    """Moves to the device those of a part's tensors that were on it when they were saved.

    A run that was saved on a CPU has no such note. Then the tensors go where the live part, `present()`, has its own.
    """
    if device.type == "cpu":
        return state
    if "on_device" in saved:
        return put_on_device(state, saved["on_device"].get(name, ()), device)
    return put_on_device(state, paths_on_device(pack(present(), f"The state of {name}")), device)


def _extra_state(weights: State) -> State:
    return {key: value for key, value in weights.items() if key.endswith("_extra_state")}


def _with_extra_state_placed(weights: State, shared: State, model: nn.Module, device: torch.device) -> State:
    if not (extra := _extra_state(weights)):
        return weights
    placed = copy.copy(weights)  # with its version metadata
    placed.update(_placed(extra, "model", shared, model.state_dict, device))
    return placed


def scored_objects(model: nn.Module, task: Task, data: Data) -> dict[str, Any]:
    """Returns the objects whose attributes a score can depend on, by their keys in the config."""
    return {"model": model, "task": task} | {
        dataset_key(split): dataset for split, dataset in data.datasets().items()
    }


def dataset_key(split: str) -> str:
    """Returns the config key of a split's dataset: "valid_news" gives "data.valid_sets.news"."""
    return f"data.{split.replace('valid_', 'valid_sets.', 1)}"


def load_for_scoring(
    model: nn.Module,
    task: Task | None,
    objects: Attributes | Roots,
    saved: State,
    weights: State,
    rank: int = 0,
) -> None:
    """Loads from a checkpoint all that its validation saw: `weights`, buffers, attributes and the task's state.

    `objects` is either an `Attributes` that already tracks them, or the objects themselves, as they were built.
    """
    shared, device = saved["shared"], next((weight.device for weight in model.parameters()), _HOST)
    own = {"attributes": {}} | saved["ranks"][rank % len(saved["ranks"])]
    with modes.as_saved(model, shared.get("flags", {}).get("in_eval")):
        attributes = objects if isinstance(objects, Attributes) else Attributes(objects)
        _deal_out(own, {"attributes": attributes}, device)
        Buffers(model).load_state_dict(shared.get("buffers", {}))
        load_weights(model, _with_extra_state_placed(weights, shared, model, device))
    if task:
        _deal_out(own, {"task": task}, device)


def own_part(saved: State, processes: Processes) -> State:
    """Returns this process's state from a checkpoint. It warns if another number of processes saved that."""
    ranks = saved["ranks"]
    if len(ranks) == processes.count:
        return {"shared": saved["shared"], "rank": ranks[processes.rank]}
    log.warning(
        "Saved by %d processes and loaded by %d: the weights, optimizer state and data position are the same, "
        "but random draws and carried hidden state are not, so this is not bit-exact.",
        len(ranks),
        processes.count,
    )
    return {
        "shared": saved["shared"],
        "rank": {key: part for key, part in ranks[0].items() if key in _FOR_ANY_COUNT},
    }
