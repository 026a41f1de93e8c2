"""Refuses an edit to src/train.py that training would follow and the tools would not.

The tools read the saved config, and call only `build_data`, `build_task` and `build_model`. So no function may change
the config, and `build` must leave the data, the task and the model as those three made them.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from steadytrain.config.components import Config, built_nodes
from steadytrain.config.defaults import built_by
from steadytrain.contracts import Data, Task
from steadytrain.engine import Trainer
from steadytrain.errors import UsageError
from steadytrain.files.trees import leaves, texts_in
from steadytrain.hardware.torch_private import forward_hooks_of
from steadytrain.state.snapshot import Snapshot, is_within
from steadytrain.state.train_state import scored_objects


@contextmanager
def config_unchanged(config: Config, function: str) -> Iterator[None]:
    """Refuses a change that the named function of src/train.py makes to the config inside this context."""
    before = copy.deepcopy(config)
    yield
    refuse_changed_config(before, config, function)


def refuse_changed_config(before: Any, after: Any, function: str) -> None:
    """Raises if the configs differ. A changed one would be saved, and so be changed again by each resume and tool."""
    old, new = ({key: repr(value) for key, value in leaves(config)} for config in (before, after))
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        raise UsageError(
            f"`{function}` in src/train.py changes {changed[0]} in the config, and a resume would change it again.\n"
            'Set it in conf/, or build from a copy, as in: make("model", config["model"] | {"width": 8}, ...)'
        )


def refuse_other_builders(build: Callable[..., Any], used: Mapping[str, Any]) -> None:
    """Raises unless the functions that `build` gave to `prepare` are those that the tools will find by name."""
    script = getattr(inspect.unwrap(build), "__globals__", {})
    for name, builder in used.items():
        if script.get(name) is not builder:
            raise UsageError(
                f"The tools call `{name}` in src/train.py, so `build` must pass that very function to `context.prepare`."
            )


def refuse_names_in_main(config: Config) -> None:
    """Raises if a command's config names code in `__main__`, which is src/train.py only while that trains."""
    for keys, text in texts_in(config):
        if text.startswith("__main__."):
            raise UsageError(
                f"The tools could not import {text}. Move it to a file such as src/mine.py, and write "
                f"{'.'.join(keys)}={text.replace('__main__', 'mine', 1)}"
            )


def configured_part(config: Config, model: nn.Module) -> nn.Module:
    """Returns the module that `model._target_` has made, which is `model` itself unless `build_model` has wrapped it."""
    configured = built_by("model", config["model"])
    return next((part for part in model.modules() if type(part) is configured), model)


class AsBuilt:
    """Remembers the data, the task and the model as they are now, in order to refuse a later change to them."""

    def __init__(self, data: Data, task: Task, model: nn.Module, is_model_lent: bool) -> None:
        self._data, self._task, self._model, self._is_model_lent = data, task, model, is_model_lent
        self._scored = scored_objects(model, task, data)
        self._snapshot, self._layers = Snapshot(self._scored | {"data": data}), _layers_of(model)

    def check_attributes(self) -> None:
        """Refuses a changed attribute, layer or hook."""
        for change in self._snapshot.changes():
            # A stream's own thread may be at work deep inside the data, and an optimizer may hang values on a weight.
            is_ours_to_check = change.holder.thing is self._data or is_within(change.path, self._scored)
            if is_ours_to_check and ".__dict__" not in change.path:
                self._refuse(change.path)
        self._check_layers()

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuses a trainer with other objects, layers or hooks. It saves any change of an attribute by itself."""
        for name, part in ("data", self._data), ("task", self._task), ("model", self._model):
            if getattr(trainer, name) is not part:
                raise _refusal(name)
        self._check_layers()

    def _check_layers(self) -> None:
        now = _layers_of(self._model)
        for path in self._layers | now:
            if self._layers.get(path) != now.get(path):
                self._refuse(path)

    def _refuse(self, path: str) -> None:
        if not (path.startswith("model") and self._is_model_lent):
            raise _refusal(path)


def lends_model(config: Config) -> bool:
    """Returns whether a policy, or any component of the user's, is given the model, and so may freeze or hook it."""
    made = {key: built_by(key, node) for key, (_, node) in built_nodes(config).items()}
    return any(
        (inspect.isclass(maker) or inspect.isfunction(maker))
        and (key.startswith("policy.") or not maker.__module__.startswith(("steadytrain.", "torch.")))
        and "model" in inspect.signature(maker).parameters
        for key, maker in made.items()
    )


def _layers_of(model: nn.Module) -> dict[str, list[Any]]:
    """Returns what decides each layer's output besides its weights and attributes: the layer itself, and its hooks."""
    return {path: [layer, *forward_hooks_of(layer)] for path, layer in model.named_modules(prefix="model")}


def _refusal(path: str) -> UsageError:
    return UsageError(
        f"`build` in src/train.py changes {path}, which `evaluate` and the other tools would not see. "
        f"Make that change in `build_{path.partition('.')[0]}`."
    )
