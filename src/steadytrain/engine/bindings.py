"""Writes value policies to their targets. Each hyperparameter has one writer."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from steadytrain.contracts import MAIN, Policy, ValuePolicy
from steadytrain.contracts.settings import is_number
from steadytrain.engine.optimizers import Optimizers, ScheduledOptimizer
from steadytrain.errors import UsageError, suggest
from steadytrain.state.progress import Progress

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class _Binding(NamedTuple):
    """A value policy, and the function that writes to its target."""

    policy: ValuePolicy
    initial: float
    write: Callable[[float], None]
    rate_of: ScheduledOptimizer | None = None  # if the target is a learning rate


class Bindings:
    """The value policies of a run, each bound to its target."""

    def __init__(
        self,
        policies: Mapping[str, Policy],
        optimizers: Optimizers,
        roots: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        self._optimizers, self._roots, self._progress = optimizers, roots, progress
        self._writers: dict[str, str] = {}  # policy names, by target
        self.undriven: dict[str, float] = {}  # each attribute as it was before a policy wrote it
        self.driven: set[tuple[int, str]] = set()  # those attributes again, as the owner's id and the name
        self._bindings = {
            name: self._bind(name, policy)
            for name, policy in policies.items()
            if isinstance(policy, ValuePolicy)
        }
        self.by_step = [name for name, binding in self._bindings.items() if binding.policy.by == "step"]
        self.values: dict[str, float] = {}  # by policy name

    def _bind(self, name: str, policy: ValuePolicy) -> _Binding:
        if policy.target is None:
            if policy.initial is None:
                raise UsageError(f"policy.{name}.initial is needed when the policy has no target.")
            return _Binding(policy, policy.initial, lambda value: None)
        write: Any
        target, rate_of = policy.target, None
        root, _, path = target.partition(".")
        try:
            if root in ("optimizer", "optimizers"):
                prefix, optimizer, path = self._optimizer_at(root, path)
                target, (configured, write) = f"{prefix}.{path}", optimizer.drive(prefix, path)
                rate_of = optimizer if path == "lr" else None
            elif root in self._roots:
                target, configured, write = _attribute(self._roots, root, path)
                self.undriven[target] = configured
                self.driven.add((id(write.args[0]), write.args[1]))
            else:
                raise UsageError(
                    "it must start with optimizer., optimizers.NAME., model., task. or update. "
                    + suggest(root, ["optimizer", "optimizers", *self._roots])
                )
        except UsageError as error:
            raise UsageError(f"policy.{name}.target={policy.target}: {error}") from None
        if (other := self._writers.setdefault(target, name)) != name:
            raise UsageError(
                f"policy.{other} and policy.{name} both drive {target}. Keep one, or change its target."
            )
        return _Binding(policy, configured if policy.initial is None else policy.initial, write, rate_of)

    def _optimizer_at(self, root: str, path: str) -> tuple[str, ScheduledOptimizer, str]:
        """Returns the config key of the optimizer that a target names, that optimizer, and the rest of the path."""
        if root == "optimizer":
            return root, self._optimizers[MAIN], path
        (name, _, path), names = path.partition("."), self._optimizers.keys() - {MAIN}
        if name not in names:
            raise UsageError(f"there is no such optimizer. {suggest(name, names)}")
        return f"optimizers.{name}.optimizer", self._optimizers[name], path.removeprefix("optimizer.")

    def drive_all(self) -> None:
        """Puts every value policy's value in force, as a new epoch or a restored state needs."""
        self.drive(self._progress.latest_epoch, max(1, self._progress.step), self._bindings)

    def drive(self, epoch: int, step: int, names: Iterable[str]) -> None:
        """Puts in force the values that these policies give for that epoch or step."""
        for name in names:
            policy, initial, write, rate_of = self._bindings[name]
            index = step if policy.by == "step" else epoch
            value = policy.value(initial, index)
            if not is_number(value) or not math.isfinite(value) or (rate_of and value < 0):
                raise UsageError(f"policy.{name} gave {value!r} for {policy.target} at step {step}.")
            if rate_of and rate_of.lr_before_resume is not None:
                before, rate_of.lr_before_resume = rate_of.lr_before_resume, None
                if policy.initial is not None or policy.value(before, index) == value:
                    raise UsageError(
                        f"{policy.target} would have no effect: policy.{name} sets the rate. Change that policy."
                    )
            self.values[name] = float(value)
            write(value)

    def attributes(self) -> dict[str, float]:
        """Returns the values that policies have put in force on the model and the task, by target."""
        driven = self._writers.items()
        return {
            target: self.values[name] for target, name in driven if target.startswith(("model.", "task."))
        }


def _attribute(roots: Mapping[str, Any], root: str, path: str) -> tuple[str, float, Any]:
    owner: Any = None
    value: Any = roots[root]
    reached, name = root, ""
    for name in path.split("."):
        if not hasattr(value, name):
            children = value.named_children() if isinstance(value, nn.Module) else ()
            known = {**getattr(value, "__dict__", {}), **dict(children)}
            names = [key for key, item in known.items() if is_number(item) or isinstance(item, nn.Module)]
            choices = [f"{reached}.{key}" for key in names if not key.startswith("_")]
            raise UsageError(f"there is no such attribute. {suggest(f'{reached}.{name}', choices)}")
        owner, value, reached = value, getattr(value, name), f"{reached}.{name}"
    if isinstance(value, _DROPOUTS):
        owner, name, value, reached = value, "p", value.p, f"{reached}.p"
    if not is_number(value):
        raise UsageError(f"it is a {type(value).__name__}, not a number.")
    return reached, value, partial(setattr, owner, name)


def apply_attributes(values: Mapping[str, float], **roots: Any) -> dict[str, float]:
    """Sets what `Bindings.attributes` gave, and returns what it replaced. A driven loss weight is part of a score."""
    replaced = {}
    for target, value in values.items():
        root, _, path = target.partition(".")
        if roots.get(root) is not None and not any(name.startswith("__") for name in path.split(".")):
            _, replaced[target], write = _attribute(roots, root, path)
            write(value)
    return replaced
