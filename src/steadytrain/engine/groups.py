"""Deals a model's parameters out to the optimizers, and within each to the groups of `param_groups`."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain.contracts import MAIN, State
from steadytrain.contracts.settings import is_number
from steadytrain.errors import UsageError, suggest
from steadytrain.state.modules import matching

log = logging.getLogger(__name__)

# The key under which a group notes what `param_groups` did to it: `lr_scale`, the entry that each setting
# was `set_by`, and the optimizer's own values that were `replaced`.
NOTES = "param_groups"


class ParameterGroups:
    """Applies the config's `optimizers` and `param_groups` to a model's parameters.

    Call `parameters` to build each optimizer, `split` before its scheduler is built, and `report` last.
    """

    def __init__(
        self, model: nn.Module, entries: Mapping[str, State], optimizers: Mapping[str, State]
    ) -> None:
        self._model, self._sizes = model, list[str]()
        self._matches = {
            name: matching(model, entry.get("match"), f"param_groups.{name}.match")
            for name, entry in entries.items()
        }
        self._settings = {name: _settings_of(name, entry) for name, entry in entries.items()}
        self._unused = [(name, key) for name, settings in self._settings.items() for key in settings]
        self._known = {"lr_scale"}
        self._owners: dict[Tensor, str] = {}
        for name, entry in optimizers.items():
            if name == MAIN or name in entries:
                raise UsageError(f"optimizers.{name}: that name is taken, by `optimizer` or in param_groups.")
            for parameter in matching(model, entry.get("match"), f"optimizers.{name}.match"):
                if (other := self._owners.setdefault(parameter, name)) != name:
                    shared = next(key for key, weight in model.named_parameters() if weight is parameter)
                    raise UsageError(f"optimizers.{other} and optimizers.{name} both match {shared}.")
        if not self.parameters(MAIN):
            raise UsageError("`optimizers` match every parameter. Drop one, and `optimizer` takes its place.")

    def parameters(self, name: str) -> list[Tensor]:
        """Returns the parameters of the optimizer with this name. The main one has all that no other matches."""
        return [weight for weight in self._model.parameters() if self._owners.get(weight, MAIN) == name]

    def split(self, name: str, optimizer: Optimizer) -> None:
        """Splits an optimizer's groups by `param_groups`, in place, since an optimizer may make its own groups."""
        label = "optimizer" if name == MAIN else f"optimizers.{name}.optimizer"
        if not all(is_number(group.get("lr")) for group in optimizer.param_groups):
            raise UsageError(f"{label} has no learning rate, which schedulers need. Set {label}.lr.")
        if not (self._matches or self._owners):
            return
        groups = []
        for group in optimizer.param_groups:
            self._known |= group.keys() - {"params"}
            members: dict[tuple[str, ...], list[Tensor]] = {}
            for parameter in group["params"]:
                if self._owners.get(parameter, MAIN) == name:
                    entries = tuple(entry for entry, found in self._matches.items() if parameter in found)
                    members.setdefault(entries, []).append(parameter)
            for entries in sorted(members, key=bool):
                groups.append(self._group(group, entries, members[entries]))
                self._sizes.append(_describe(name, entries, groups[-1]))
        if len(groups) > 1 and isinstance(optimizer, torch.optim.LBFGS):
            raise UsageError(
                f"{label}: L-BFGS treats all its parameters as one, so param_groups cannot apply."
            )
        optimizer.param_groups[:] = groups

    def _group(self, parent: State, entries: Sequence[str], parameters: list[Tensor]) -> State:
        group = {
            key: parameters if key == "params" else copy.deepcopy(value) for key, value in parent.items()
        }
        set_by, lr_scale = {}, 1.0
        for entry in entries:
            for key, value in self._settings[entry].items():
                if key in ("lr", "lr_scale"):
                    # A scale on whatever the scheduler writes, so that every scheduler keeps the proportion.
                    set_by["lr"], lr_scale = entry, value / parent["lr"] if key == "lr" else value
                elif key in group:
                    set_by[key], group[key] = entry, _like(parent[key], value, f"param_groups.{entry}.{key}")
        self._unused = [
            (entry, key) for entry, key in self._unused if set_by.get(key.replace("lr_scale", "lr")) != entry
        ]
        replaced = {key: parent[key] for key in set_by}
        return group | {NOTES: {"lr_scale": lr_scale, "set_by": set_by, "replaced": replaced}}

    def report(self) -> None:
        """Refuses a setting that reached no parameter, and logs the groups."""
        if self._unused:
            entry, key = self._unused[0]
            why = (
                "later entries replace it, or its parameters' optimizer has no such setting."
                if key in self._known
                else f"the optimizer has no such setting. {suggest(key, self._known)}"
            )
            raise UsageError(f"param_groups.{entry}.{key} would have no effect: {why}")
        if self._sizes:
            log.info("Parameter groups:%s", "".join(f"\n  {line}" for line in self._sizes))


def _settings_of(name: str, entry: State) -> State:
    settings = {key: value for key, value in entry.items() if key not in ("match", "params")}
    settings = {key: value for key, value in settings.items() if value is not None}
    if not settings:
        raise UsageError(
            f"param_groups.{name} sets nothing. Give it lr_scale, or a setting of the optimizer."
        )
    if "lr" in settings and "lr_scale" in settings:
        raise UsageError(f"param_groups.{name} has both lr and lr_scale. Keep one.")
    rate = settings.get("lr", settings.get("lr_scale", 1))
    if not (is_number(rate) and 0 < rate < math.inf):
        raise UsageError(
            f"param_groups.{name}: the rate must be above 0, not {rate!r}. To freeze, use +policy=freeze."
        )
    return settings


def _like(own: Any, value: Any, key: str) -> Any:
    """Refuses an entry's value unless it is of the kind of `own`. The optimizer checked only its own values."""
    if isinstance(own, tuple | list):
        if not (isinstance(value, list | tuple) and len(value) == len(own)):
            raise UsageError(f"{key} must be a list of {len(own)} values, not {value!r}.")
        return tuple(_like(*pair, key) for pair in zip(own, value, strict=True))
    if is_number(own) and not (is_number(value) and math.isfinite(value) and value >= min(0, own)):
        raise UsageError(f"{key} must be a number, at least 0, not {value!r}.")
    return value


def _describe(optimizer: str, entries: Sequence[str], group: State) -> str:
    notes, parameters = group[NOTES], group["params"]
    shown = {key: group[key] for key in notes["set_by"]} | {"lr": f"{group['lr'] * notes['lr_scale']:g}"}
    return (
        f"{' + '.join([optimizer, *entries])}: {sum(weight.numel() for weight in parameters):,} parameters in "
        f"{len(parameters)} tensors; {', '.join(f'{key} {value}' for key, value in shown.items())}"
    )
