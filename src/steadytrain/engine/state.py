"""Everything that changes during training, by name. Resume, rollback and replay all load it."""

import copy
import logging
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.boundary import modes
from steadytrain.boundary.media import from_plain, to_plain
from steadytrain.boundary.modules import Buffers, Flags, load_weights
from steadytrain.boundary.packing import copied, pack
from steadytrain.boundary.placement import paths_on_device, put_on_device
from steadytrain.contracts import MAIN, Data, State, Stateful, StepResult, Task
from steadytrain.engine.optimizers import Optimizers
from steadytrain.improvement import is_step_tag
from steadytrain.processes import Processes
from steadytrain.state.attributes import Attributes
from steadytrain.state.snapshot import Roots

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
# What another number of processes takes from the first.
_FOR_ANY_COUNT = ("stream", "attributes", "on_device")


@dataclass
class Progress:
    """Where a run stands, and the sums of the epoch in hand. The fields are part of the disk format.

    An epoch goes from "between" to "train" at its first step, to "validate" after its last, and back once its
    line is logged. A run can be saved in each phase, and also while a validation by step is due.
    """

    step: int = 0  # steps finished
    epoch: int = 0  # the one in hand, or the next
    phase: Literal["between", "train", "validate"] = "between"
    epoch_steps: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    scalars: dict[str, Any] = field(default_factory=dict)  # from policies, for the epoch's line; media too
    lr: float = 0.0  # of the latest update, apart from its batch's own scale
    best: dict[str, Any] | None = None  # over whole epochs
    ranking: str = ""  # the mode and metric that chose `best`
    metrics: dict[str, float] = field(default_factory=dict)  # the latest epoch line
    metrics_step: int = -1
    stop_reason: str | None = None
    stop_revision: int = 0  # a stop holds until the config changes
    # Older states lack the rest.
    other_sums: dict[str, dict[str, float]] = field(default_factory=dict)  # by name in `optimizers`
    steps_without_main: int = 0  # in which only other optimizers had a turn
    unlogged: dict[str, float] = field(default_factory=dict)  # of their turns since the last step line
    step_validation_due: bool = False
    step_metrics: dict[str, float] = field(default_factory=dict)  # of this step's validation, if it had one

    @property
    def is_cut_short(self) -> bool:
        """Validated in mid-epoch, because the run was ending."""
        return self.phase == "train" and self.metrics_step == self.step

    @property
    def latest_epoch(self) -> int:
        return max(0, self.epoch - (self.phase == "between"))

    @property
    def validation_due(self) -> bool:
        return self.step_validation_due or self.phase == "validate"

    @property
    def metrics_now(self) -> dict[str, float]:
        """What validations have said of the present weights."""
        return (self.metrics if self.metrics_step == self.step else {}) | self.step_metrics

    @property
    def position(self) -> tuple[Any, ...]:
        """Two states of one run at the same position are the same."""
        return self.step, self.phase, self.step_validation_due, self.metrics_step, self.stop_reason

    def has_logged(self, line: Mapping[str, Any]) -> bool:
        """Whether a line of metrics.jsonl belongs to the past of this state."""
        if self.step_validation_due and line["step"] == self.step and _is_of_step_validation(line):
            return False
        return line["step"] <= self.step and (
            line["axis"] == "step" or line["epoch"] < self.epoch + self.is_cut_short
        )

    def begin_epoch(self) -> None:
        self.phase, self.epoch_steps, self.sums, self.losses = "train", 0, {}, array("d")
        self.other_sums, self.steps_without_main = {}, 0

    def add(self, results: Mapping[str, StepResult]) -> None:
        if MAIN in results:
            self.losses.append(results[MAIN].loss)
        else:
            self.steps_without_main += 1
        for optimizer, result in results.items():
            sums = self.sums if optimizer == MAIN else self.other_sums.setdefault(optimizer, {})
            for name, value in result.sums.items():
                sums[name] = sums[name] + value if name in sums else value

    @property
    def skipped_steps(self) -> int:
        return self.epoch_steps - len(self.losses) - self.steps_without_main

    def state_dict(self) -> State:
        return {
            **vars(self),
            "losses": torch.from_numpy(np.array(self.losses)),
            "scalars": to_plain(self.scalars),
        }

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(Progress()) | state, losses=array("d", state["losses"].tolist()))
        self.scalars = from_plain(self.scalars)


def _is_of_step_validation(line: Mapping[str, Any]) -> bool:
    """Of metrics.jsonl, or of media.jsonl, whose tags are under `values`."""
    return "val/loss_step" in line or any(map(is_step_tag, line.get("values", ())))


@dataclass
class Timing:
    """Seconds in the epoch in hand. Apart from `Progress`, because only these differ between two runs."""

    batch: float = 0.0
    step: float = 0.0
    train: float = 0.0
    validation: float = 0.0
    checkpoint: float = 0.0

    def scalars(self, steps: int) -> dict[str, float]:
        return {
            "time/epoch": self.train + self.validation + self.checkpoint,
            "time/train": self.train,
            "time/validation": self.validation,
            "time/checkpoint": self.checkpoint,
            "time/total_batch_iter": self.batch,
            "time/total_train_step": self.step,
            "time/avg_batch_iter": self.batch / steps,
            "time/avg_train_step": self.step / steps,
        }

    def reset(self) -> None:
        self.load_state_dict(vars(Timing()))

    def state_dict(self) -> State:
        return dict(vars(self))

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)


@dataclass
class Registry:
    """Gathers the parts of a run's state into one, and deals one out to them again."""

    model: nn.Module
    optimizers: Optimizers  # their keys stand beside those of `shared`
    attributes: Attributes
    averages: Callable[[], Mapping[Tensor, Tensor]]
    shared: Mapping[str, Stateful]  # the same in every process
    per_rank: Mapping[str, Stateful]
    device: torch.device

    def __post_init__(self) -> None:
        self._beside_weights: dict[str, Stateful] = {
            "flags": Flags(self.model),
            "buffers": Buffers(self.model),
        }

    def state_dict(self) -> State:
        """Packed. It aliases live tensors: copy it before the next step."""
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
        """Leaves `state` untouched, and shares nothing with it. A part that it lacks stays as it is."""
        shared = state["shared"]
        # Early, since a change of mode may move weights and attributes.
        _deal_out(shared, {"flags": self._beside_weights["flags"]}, _HOST)
        # Before each part's own state, which has the last word. They may give the model more buffers and layers.
        _deal_out({"attributes": {}} | state["rank"], {"attributes": self.attributes}, self.device)
        _deal_out(shared, self._beside_weights, _HOST)  # the flags again, for the parts that are new
        load_weights(self.model, _with_extra_state_placed(shared["model"], shared, self.model, self.device))
        self.optimizers.load_state_dict({key: copied(shared.get(key)) for key in Optimizers.STATE_KEYS})
        _deal_out(shared, self.shared, self.device)
        _deal_out(state["rank"], self.per_rank, self.device)


def _packed(parts: State, device: torch.device) -> State:
    packed = {name: pack(part, f"The state of {name}") for name, part in parts.items()}
    if device.type == "cpu":
        return packed
    # torch itself places weights and an optimizer's state.
    ours = packed.keys() - {"model", "averages", "buffers", *Optimizers.STATE_KEYS}
    unplaced = {name: packed[name] for name in sorted(ours)}
    unplaced["model"] = _extra_state(packed.get("model", {}))
    on_device = {name: paths for name, part in unplaced.items() if (paths := paths_on_device(part))}
    return packed | {"on_device": on_device}


def _deal_out(saved: State, parts: Mapping[str, Stateful], device: torch.device) -> None:
    for name, part in parts.items():
        if name in saved:
            part.load_state_dict(copied(_placed(saved[name], name, saved, part.state_dict, device)))


def _placed(state: Any, name: str, saved: State, present: Callable[[], Any], device: torch.device) -> Any:
    """A state from a CPU does not say what belongs on the device, so it follows the part's present one."""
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
    """Returns those whose attributes a score can depend on, by their keys in the config."""
    return {"model": model, "task": task} | {
        dataset_key(split): one for split, one in data.datasets().items()
    }


def dataset_key(split: str) -> str:
    return f"data.{split.replace('valid_', 'valid_sets.', 1)}"


def load_for_scoring(
    model: nn.Module,
    task: Task | None,
    objects: Attributes | Roots,
    saved: State,
    weights: State,
    rank: int = 0,
) -> None:
    """Puts in all that a validation saw of a state from disk. `objects` are as they were built, or are being watched."""
    shared, device = saved["shared"], next((one.device for one in model.parameters()), _HOST)
    own = {"attributes": {}} | saved["ranks"][rank % len(saved["ranks"])]
    with modes.as_saved(model, shared.get("flags", {}).get("in_eval")):
        attributes = objects if isinstance(objects, Attributes) else Attributes(objects)
        _deal_out(own, {"attributes": attributes}, device)
        Buffers(model).load_state_dict(shared.get("buffers", {}))
        load_weights(model, _with_extra_state_placed(weights, shared, model, device))
    if task:
        _deal_out(own, {"task": task}, device)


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
    return {
        "shared": saved["shared"],
        "rank": {key: one for key, one in ranks[0].items() if key in _FOR_ANY_COUNT},
    }
