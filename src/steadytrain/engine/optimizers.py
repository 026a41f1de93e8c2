"""An optimizer with all that belongs to it: its scheduler, its clipping, and the settings that policies drive."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import methodcaller
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.contracts import MAIN, Scalars, Scheduler, State, Watcher
from steadytrain.contracts.settings import is_number
from steadytrain.engine.fused_adam import FusedAdam
from steadytrain.engine.groups import NOTES
from steadytrain.errors import UsageError, suggest
from steadytrain.tensors import is_sharded, map_tensors, placed_like, tensors_in

# When a policy drives one of these, a group with its own value keeps its proportion. A momentum cannot be scaled so.
_PROPORTIONAL = ("weight_decay", "eps")


class ScheduledOptimizer:
    """An optimizer, its scheduler, and the norm at which its gradients are clipped."""

    def __init__(self, optimizer: Optimizer, scheduler: Scheduler, clip_norm: float | None) -> None:
        if not hasattr(scheduler, "plan"):
            raise UsageError(
                f"{type(scheduler).__name__} is not a steadytrain scheduler. Name one of torch's with scheduler=torch."
            )
        self.optimizer, self.scheduler, self.clip_norm = optimizer, scheduler, clip_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self._fused_adam = FusedAdam.of(optimizer)
        # As configured: schedulers have not yet written to the groups.
        self._configured = [
            {
                key: group.get("initial_lr", value) if key == "lr" else value
                for key, value in group.items()
                if key != "params"
            }
            for group in optimizer.param_groups
        ]
        self._notes = [
            group.get(NOTES, {"lr_scale": 1.0, "set_by": {}, "replaced": {}}) for group in self._configured
        ]
        self._rate_groups = {
            notes["set_by"]["lr"]: index for index, notes in enumerate(self._notes) if "lr" in notes["set_by"]
        }
        self._has_scales = any(notes["lr_scale"] != 1 for notes in self._notes)
        self._driven: list[str] = []
        self._driven_lr: float | None = None
        self.lr_before_resume: float | None = None  # set if a resume has changed the rate

    def step(self, *closure: Any) -> None:
        """Steps the optimizer, through `FusedAdam` where that applies."""
        if closure or not (self._fused_adam and self._fused_adam.step()):
            self.optimizer.step(*closure)

    def scale_rates(self, scale: float) -> list[Any] | None:
        """Puts the rates of one update in force, and returns the scheduler's for `restore_rates`."""
        if self._driven_lr is None and scale == 1 and not self._has_scales:
            return None
        scheduled = [group["lr"] for group in self.optimizer.param_groups]
        for group, notes in zip(self.optimizer.param_groups, self._notes, strict=True):
            if self._driven_lr is not None:
                group["lr"] = self._driven_lr * (group["lr"] / self._configured[0]["lr"])
            group["lr"] = group["lr"] * scale * notes["lr_scale"]
        return scheduled

    def rates(self) -> dict[str, float]:
        """Returns the rates in force: the optimizer's own under "", and those that `param_groups` entries set."""
        groups = self.optimizer.param_groups
        rates = {"": float(groups[0]["lr"]) / self._notes[0]["lr_scale"]}
        for entry, index in self._rate_groups.items():
            rates[entry] = float(groups[index]["lr"])
        return rates

    def restore_rates(self, scheduled: list[Any]) -> None:
        """Undoes `scale_rates`, since many schedulers compute the next rate from the one that they wrote last."""
        for group, lr in zip(self.optimizer.param_groups, scheduled, strict=True):
            group["lr"] = lr

    def drive(self, prefix: str, path: str) -> tuple[float, Callable[[float], None]]:
        """Hands a setting, such as "lr" or "betas.0", to a policy. Returns its configured value and a setter."""
        settings: dict[str, float] = {}
        for group, notes in reversed(list(zip(self._configured, self._notes, strict=True))):
            settings |= _numbers(group | notes["replaced"])
        if path not in settings:
            choices = (f"{prefix}.{key}" for key in settings)
            raise UsageError(f"there is no such setting. {suggest(f'{prefix}.{path}', choices)}")
        key, _, index = path.partition(".")
        self._driven.append(key)
        shared, configured = settings[path], [_numbers(group).get(path) for group in self._configured]

        def write(value: float) -> None:
            if key == "lr":
                self._driven_lr = value
                return
            for group, notes, own in zip(self.optimizer.param_groups, self._notes, configured, strict=True):
                if own is None:
                    continue
                if own == shared and key not in notes["set_by"]:
                    own = value
                elif shared and key in _PROPORTIONAL:
                    own *= value / shared
                group[key] = (*group[key][: int(index)], own, *group[key][int(index) + 1 :]) if index else own

        return shared, write

    def state_dict(self) -> State:
        return {
            "optimizer": self.optimizer.state_dict(),
            "hyperparameters": {"configured": self._configured, "driven": self._driven},
            "scheduler": self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.load_optimizer_state(state["optimizer"])
        self._reapply_changed_settings(**state["hyperparameters"])
        self.scheduler.load_state_dict(state["scheduler"])

    def load_optimizer_state(self, saved: State) -> None:
        """Loads the optimizer's own `state_dict`, with each tensor in the type and the shard that it had.

        torch casts them to their parameter's type, and in bfloat16 a count of steps ends at 256.
        """
        with _keeping_containers(self.optimizer):
            self.optimizer.load_state_dict(saved)
        numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
        for number, parameter in zip(numbers, self.parameters, strict=False):
            slots, saved_slots = (
                self.optimizer.state.get(parameter, {}),
                saved.get("state", {}).get(number, {}),
            )
            for name, value in slots.items():
                if name != "step" and any(
                    tensor.dtype != parameter.dtype for tensor in tensors_in(saved_slots.get(name))
                ):
                    value = slots[name] = map_tensors(methodcaller("to", parameter.device), saved_slots[name])
                if is_sharded(parameter) and isinstance(value, Tensor) and value.shape == parameter.shape:
                    slots[name] = placed_like(value, parameter)

    def _reapply_changed_settings(self, configured: list[State], driven: list[str]) -> None:
        """Overwrites the settings that were just loaded, where a resume has changed them or a policy drove them."""
        if (before := configured[0]["lr"]) != self._configured[0]["lr"]:
            self.lr_before_resume = before
        for group, now, then in zip(self.optimizer.param_groups, self._configured, configured, strict=True):
            for key, value in now.items():
                if key != "lr" and (value != then.get(key) or key in driven):
                    group[key] = value


@contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """Keeps the optimizer's `state` and `param_groups` the same objects while it loads.

    torch loads into new ones, and an optimizer inside this one, as Lookahead has, would still share the old.
    """
    kept: Any = {name: getattr(optimizer, name) for name in ("state", "param_groups")}
    yield
    loaded: Any = {name: getattr(optimizer, name) for name in kept}
    groups = zip(kept["param_groups"], loaded["param_groups"], strict=True)
    for old, new in [(kept["state"], loaded["state"]), *groups]:
        if old is not new:
            old.clear()
            old.update(new)
    for owner in [optimizer, *(inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer))]:
        vars(owner).update({name: kept[name] for name in kept if vars(owner).get(name) is loaded[name]})


def _numbers(group: State) -> dict[str, float]:
    """Returns a group's numeric settings by path, such as "eps" or "betas.0"."""
    found: dict[str, float] = {}
    for key, value in group.items():
        items = enumerate(value) if isinstance(value, tuple | list) else [("", value)]
        found |= {f"{key}.{index}".rstrip("."): item for index, item in items if is_number(item)}
    return found


class Optimizers(dict[str, ScheduledOptimizer]):
    """A run's optimizers by name, the main one first."""

    @cached_property
    def names(self) -> Sequence[str]:
        """The optimizers' names. It is always the same tuple, which lets `named` take a fast path."""
        return tuple(self)

    def named(self, names: str | Sequence[str]) -> dict[str, ScheduledOptimizer]:
        """Returns the optimizers with these names, in the run's order, and refuses an unknown name."""
        if names is self.names:
            return self
        names = (names,) if isinstance(names, str) else names
        if unknown := set(names) - self.keys():
            name = min(unknown)
            raise UsageError(
                f"The update asks for an optimizer '{name}', which is not in the config. {suggest(name, self)}"
            )
        return {name: scheduled for name, scheduled in self.items() if name in names}

    def by_key(self, part: str) -> dict[str, Any]:
        """Returns each "optimizer" or each "scheduler", as `part` says, by its key in the config."""
        return {
            part if name == MAIN else f"optimizers.{name}.{part}": getattr(scheduled, part)
            for name, scheduled in self.items()
        }

    def watch(self, metrics: Scalars) -> dict[str, float]:
        """Shows an epoch's validation to the optimizers that read it, and returns their scalars."""
        return {
            tag if name == MAIN else tag.replace("/", f"/{name}/", 1): value
            for name, scheduled in self.items()
            if isinstance(scheduled.optimizer, Watcher)
            for tag, value in scheduled.optimizer.epoch_finished(metrics).items()
        }

    def state_dict(self) -> State:
        others = {name: scheduled.state_dict() for name, scheduled in self.items() if name != MAIN}
        return self[MAIN].state_dict() | ({"optimizers": others} if others else {})

    def load_state_dict(self, state: State) -> None:
        for name, scheduled in self.items():
            scheduled.load_state_dict(state if name == MAIN else state["optimizers"][name])
