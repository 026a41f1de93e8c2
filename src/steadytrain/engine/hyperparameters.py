"""Writes value policies to their targets. Each hyperparameter has one writer."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from steadytrain.contracts import Policy, State, Task, ValuePolicy
from steadytrain.errors import UsageError, suggest

_LR = "optimizer.lr"
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class _Binding(NamedTuple):
    policy: ValuePolicy
    initial: float
    write: Callable[[float], None]


class Hyperparameters:
    def __init__(
        self, policies: Mapping[str, Policy], optimizer: Optimizer, model: nn.Module, task: Task
    ) -> None:
        self._optimizer, self._roots = optimizer, {"model": model, "task": task}
        # As configured: schedulers have not yet written to the groups.
        self._configured = [
            {
                key: group.get("initial_lr", value) if key == "lr" else value
                for key, value in group.items()
                if key != "params"
            }
            for group in optimizer.param_groups
        ]
        self._lr: float | None = None
        self._lr_before_resume: float | None = None
        self._bindings: dict[str, _Binding] = {}
        self._writers: dict[str, str] = {}
        self.values: dict[str, float] = {}  # by policy name
        for name, policy in policies.items():
            if isinstance(policy, ValuePolicy):
                self._bindings[name] = self._bind(name, policy)
        self.by_step = [name for name, binding in self._bindings.items() if binding.policy.by == "step"]

    @property
    def names(self) -> list[str]:
        return list(self._bindings)

    def _bind(self, name: str, policy: ValuePolicy) -> _Binding:
        if policy.target is None:
            if policy.initial is None:
                raise UsageError(f"policy.{name}.initial is needed when the policy has no target.")
            return _Binding(policy, policy.initial, lambda value: None)
        root, _, path = policy.target.partition(".")
        try:
            if root not in ("optimizer", *self._roots):
                raise UsageError(
                    f"it must start with optimizer., model. or task. {suggest(root, ['optimizer', *self._roots])}"
                )
            target, configured, write = (
                self._group_setting(path) if root == "optimizer" else _attribute(self._roots, root, path)
            )
        except UsageError as error:
            raise UsageError(f"policy.{name}.target={policy.target}: {error}") from None
        if (other := self._writers.setdefault(target, name)) != name:
            raise UsageError(
                f"policy.{other} and policy.{name} both drive {target}. Keep one, or change its target."
            )
        return _Binding(policy, configured if policy.initial is None else policy.initial, write)

    def _group_setting(self, path: str) -> tuple[str, float, Callable[[float], None]]:
        settings: dict[str, float] = {}
        for group in reversed(self._configured):
            for key, value in group.items():
                items = enumerate(value) if isinstance(value, tuple | list) else [("", value)]
                settings |= {f"{key}.{index}".rstrip("."): item for index, item in items if _is_number(item)}
        if path not in settings:
            raise UsageError(
                f"there is no such setting. {suggest(f'optimizer.{path}', (f'optimizer.{key}' for key in settings))}"
            )
        key, _, index = path.partition(".")

        def write(value: float) -> None:
            if key == "lr":
                self._lr = value
                return
            for group in self._optimizer.param_groups:
                if key in group and index:
                    group[key] = (*group[key][: int(index)], value, *group[key][int(index) + 1 :])
                elif key in group:
                    group[key] = value

        return f"optimizer.{path}", settings[path], write

    def drive(self, epoch: int, step: int, names: list[str]) -> None:
        for name in names:
            policy, initial, write = self._bindings[name]
            index = step if policy.by == "step" else epoch
            value = policy.value(initial, index)
            if not _is_number(value) or not math.isfinite(value) or (policy.target == _LR and value < 0):
                raise UsageError(f"policy.{name} gave {value!r} for {policy.target} at step {step}.")
            if policy.target == _LR and self._lr_before_resume is not None:
                before, self._lr_before_resume = self._lr_before_resume, None
                if policy.initial is not None or policy.value(before, index) == value:
                    raise UsageError(
                        f"optimizer.lr would have no effect: policy.{name} sets the rate. Change that policy."
                    )
            self.values[name] = float(value)
            write(value)

    def attributes(self) -> dict[str, float]:
        """The values in force on the model and the task, by target."""
        return {
            target: self.values[name]
            for target, name in self._writers.items()
            if not target.startswith("optimizer.")
        }

    def step_optimizer(self, scale: float) -> float:
        """Returns the learning rate used. The scheduler's own numbers are put back: many compound on them."""
        groups = self._optimizer.param_groups
        if self._lr is None and scale == 1:
            self._optimizer.step()
            return float(groups[0]["lr"])
        scheduled = [group["lr"] for group in groups]
        for group in groups:
            if self._lr is not None:
                group["lr"] = self._lr * (group["lr"] / self._configured[0]["lr"])
            group["lr"] *= scale
        used = float(groups[0]["lr"])
        self._optimizer.step()
        for group, lr in zip(groups, scheduled, strict=True):
            group["lr"] = lr
        return used

    def state_dict(self) -> State:
        driven = [target.split(".")[1] for target in self._writers if target.startswith("optimizer.")]
        return {"configured": self._configured, "driven": driven}

    def load_state_dict(self, state: State) -> None:
        """The optimizer has just loaded its old settings; those that the config has changed are applied again."""
        if (before := state["configured"][0]["lr"]) != self._configured[0]["lr"]:
            self._lr_before_resume = before
        for group, now, then in zip(
            self._optimizer.param_groups, self._configured, state["configured"], strict=True
        ):
            for key, value in now.items():
                if key != "lr" and (value != then.get(key) or key in state["driven"]):
                    group[key] = value


def _attribute(roots: Mapping[str, Any], root: str, path: str) -> tuple[str, float, Callable[[float], None]]:
    owner: Any = None
    value: Any = roots[root]
    reached, name = root, ""
    for name in path.split("."):
        if not hasattr(value, name):
            known = {**getattr(value, "__dict__", {}), **getattr(value, "_modules", {})}
            names = [key for key, item in known.items() if _is_number(item) or isinstance(item, nn.Module)]
            choices = [f"{reached}.{key}" for key in names if not key.startswith("_")]
            raise UsageError(f"there is no such attribute. {suggest(f'{reached}.{name}', choices)}")
        owner, value, reached = value, getattr(value, name), f"{reached}.{name}"
    if isinstance(value, _DROPOUTS):
        owner, name, value, reached = value, "p", value.p, f"{reached}.p"
    if not _is_number(value):
        raise UsageError(f"it is a {type(value).__name__}, not a number.")
    return reached, value, lambda new: setattr(owner, name, new)


def apply_attributes(values: Mapping[str, float], model: nn.Module, task: Task) -> None:
    """Sets what `Hyperparameters.attributes` gave. A driven loss weight, say, is part of a checkpoint's score."""
    for target, value in values.items():
        root, _, path = target.partition(".")
        if root in ("model", "task") and not any(name.startswith("__") for name in path.split(".")):
            _attribute({"model": model, "task": task}, root, path)[2](value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
