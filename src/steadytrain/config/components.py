"""`COMPONENTS`, the table of the top-level config keys from which src/train.py builds something.

The config check reads it for what is valid, a resume for what may change, and the trust check for what is safe.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steadytrain.hardware.garbage import collector_paused

# A command first imports torch here, and that is faster while the garbage collector is paused.
with collector_paused():
    import torch

    from steadytrain import contracts
    from steadytrain.engine import Parallel, Trainer, TrainerConfig
    from steadytrain.runs import Checkpoints

Config = dict[str, Any]


@dataclass(frozen=True)
class Component:
    """The rules for one top-level key of the config, such as `model`."""

    classes: tuple[type, ...] = ()  # base classes; a stranger's config may name a subclass without trust=true
    passed: tuple[str, ...] = ()  # constructor arguments that src/train.py passes; they are not settings
    may_change: tuple[str, ...] = ("*",)  # patterns for the keys below this one that a resume may change
    may_not_change: tuple[str, ...] = ()  # exceptions to `may_change`
    is_fixed_group: bool = True  # a resume cannot choose another file of conf/KEY/
    settings: type | None = None  # a class besides the `_target_` that the node's keys are checked against
    is_required: bool = False  # every config has this key, even one that an old release saved
    is_map: bool = False  # the key holds any number of named entries, as in policy.NAME


_CLASS = ("_target_", "_live_")  # the keys that name the class of a config node and of a live object

# A group of your own needs a row here, such as `"augment": Component()`, and a `make` call in src/train.py.
COMPONENTS = {
    "data": Component(
        (contracts.Data, torch.utils.data.Dataset),
        may_change=("path", "url", "num_workers", "eval_batch_size"),
        is_required=True,
    ),
    "task": Component((contracts.Task,), may_not_change=_CLASS, is_required=True),
    "model": Component((torch.nn.Module,), may_change=("*dropout*", "alpha", "beta"), is_required=True),
    "optimizer": Component(
        (torch.optim.Optimizer,), ("params", "model"), may_not_change=("_target_",), is_required=True
    ),
    "scheduler": Component(
        (contracts.Scheduler, torch.optim.lr_scheduler.LRScheduler),
        ("optimizer",),
        may_not_change=("_target_", "build.*"),
        is_required=True,
    ),
    "update": Component((contracts.Update,), may_not_change=_CLASS, is_required=True),
    "param_groups": Component(
        may_change=("*.*",), may_not_change=("*.match",), is_map=True, is_fixed_group=False
    ),
    "optimizers": Component(
        may_not_change=("*.match", "*._target_", "*.scheduler.build.*"), is_map=True, is_fixed_group=False
    ),
    "policy": Component((contracts.Policy,), is_map=True),
    "logger": Component((contracts.Logger,), is_map=True, is_fixed_group=False),
    "metrics": Component(is_map=True, is_fixed_group=False),
    "parallel": Component((Parallel,), ("processes",), is_fixed_group=False, is_required=True),
    "checkpoint": Component((Checkpoints,), ("folder", "processes"), is_fixed_group=False, is_required=True),
    "trainer": Component((Trainer,), is_fixed_group=False, settings=TrainerConfig, is_required=True),
}


def entries(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns the entries of a map such as `policy`, except for those that are set to null to drop them."""
    return {name: node for name, node in (config.get(key) or {}).items() if node is not None}


def _names_a_class(node: Any) -> bool:
    return isinstance(node, Mapping) and "_target_" in node


def built_nodes(config: Config) -> dict[str, tuple[Component, Any]]:
    """Returns each node that needs a `_target_`, with its `Component`, by a dotted key such as `policy.ema`."""
    nodes = {
        key: (component, config.get(key))
        for key, component in COMPONENTS.items()
        if component.is_required or (not component.is_map and _names_a_class(config.get(key)))
    }
    for key in ("policy", "logger"):
        nodes |= {f"{key}.{name}": (COMPONENTS[key], node) for name, node in entries(config, key).items()}
    for name, entry in entries(config, "optimizers").items():
        for key in ("optimizer", "scheduler") if entry.get("scheduler") else ("optimizer",):
            nodes[f"optimizers.{name}.{key}"] = COMPONENTS[key], entry.get(key)
    return nodes
