"""The one table of what a config can name. The config check, resumes and the trust check all read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steadytrain.app.collector import collector_paused

with collector_paused():  # a command imports torch here first
    import torch

    from steadytrain import contracts
    from steadytrain.engine import Parallel, Trainer
    from steadytrain.runs import Checkpoints

Config = dict[str, Any]

PLAIN = {"_target_": "steadytrain.contracts.Update"}  # the update of a config that names none


@dataclass(frozen=True)
class Component:
    """A top-level key of the config that src/train.py builds something from."""

    classes: tuple[type, ...] = ()  # their subclasses need no trust in a stranger's config
    passed: tuple[str, ...] = ()  # constructor arguments that src/train.py passes; they are not settings
    may_change: tuple[str, ...] = ("*",)  # on a resume, as patterns on the keys below it
    may_not_change: tuple[str, ...] = ()
    is_fixed_group: bool = True  # a resume cannot choose another file of conf/KEY/
    is_map: bool = False  # it holds any number of components, by name
    is_optional: bool = False  # an older config may lack it


_CLASS = ("_target_", "_live_")

COMPONENTS = {
    "data": Component(
        (contracts.Data, torch.utils.data.Dataset),
        may_change=("path", "url", "num_workers", "eval_batch_size"),
    ),
    "task": Component((contracts.Task,), may_not_change=_CLASS),
    "model": Component((torch.nn.Module,), may_change=("*dropout*", "alpha", "beta")),
    "optimizer": Component((torch.optim.Optimizer,), ("params", "model"), may_not_change=("_target_",)),
    "scheduler": Component(
        (contracts.Scheduler, torch.optim.lr_scheduler.LRScheduler),
        ("optimizer",),
        may_not_change=("_target_", "build.*"),
    ),
    "update": Component((contracts.Update,), may_not_change=_CLASS, is_optional=True),
    "param_groups": Component(
        may_change=("*.*",), may_not_change=("*.match",), is_map=True, is_fixed_group=False
    ),
    "optimizers": Component(
        may_not_change=("*.match", "*._target_", "*.scheduler.build.*"), is_map=True, is_fixed_group=False
    ),
    "policy": Component((contracts.Policy,), is_map=True),
    "logger": Component((contracts.Logger,), is_map=True, is_fixed_group=False),
    "metrics": Component(is_map=True, is_fixed_group=False),
    "parallel": Component((Parallel,), ("processes",), is_fixed_group=False),
    "checkpoint": Component((Checkpoints,), ("folder", "processes"), is_fixed_group=False),
    "trainer": Component(
        (Trainer,),
        (
            "data",
            "parallel",
            "optimizer",
            "scheduler",
            "policies",
            "checkpoints",
            "metrics",
            "signals",
            "seed",
            "revision",
            "optimizers",
            "update",
            "loggers",
        ),
        is_fixed_group=False,
    ),
}


def entries(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Those of a map, such as `policy`, that have not been dropped with null."""
    return {name: node for name, node in (config.get(key) or {}).items() if node is not None}


def timeout_in(config: Config) -> float | None:
    """It is needed before the config has been checked."""
    minutes = config["parallel"].get("timeout_minutes") if isinstance(config.get("parallel"), dict) else None
    return minutes if isinstance(minutes, int | float) and minutes < 10**6 else None


def built_nodes(config: Config) -> dict[str, tuple[Component, Any]]:
    """Each node that needs a `_target_`, by its whole key."""
    nodes = {
        key: (one, config.get(key))
        for key, one in COMPONENTS.items()
        if not one.is_map and (key in config or not one.is_optional)
    }
    for key in ("policy", "logger"):
        nodes |= {f"{key}.{name}": (COMPONENTS[key], node) for name, node in entries(config, key).items()}
    for name, entry in entries(config, "optimizers").items():
        for key in ("optimizer", "scheduler") if entry.get("scheduler") else ("optimizer",):
            nodes[f"optimizers.{name}.{key}"] = COMPONENTS[key], entry.get(key)
    return nodes
