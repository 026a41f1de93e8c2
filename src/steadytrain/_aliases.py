"""Keeps the released import path of each module that has moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "data.buckets": "data.text.buckets",
    "data.corpus": "data.text.corpus",
    "data.dates": "data.text.dates",
    "data.parallel_text": "data.text.parallel_text",
    "data.pydoc": "data.text.pydoc",
    "data.reading": "data.text.reading",
    "data.tokenising": "data.text.token_files",
    "data.tokenizers": "data.text.tokenizers",
    "data.windows": "data.text.windows",
    "engine.hyperparameters": "engine.bindings",
    "engine.orders": "engine.requests",
    "engine.policies": "engine.requests",
    "engine.progress": "engine.state",
    "engine.recorder": "recorder.recorder",
    "engine.signals": "engine.requests",
    "policies.arrays": "policies.array_files",
    "policies.progress": "policies.progress_bar",
    "policies.values": "policies.schedules",
    "runs.events": "loggers.events",
    "runs.incidents": "recorder.incidents",
    "runs.leaderboard": "sweeps.leaderboard",
    "runs.metrics": "loggers.metrics",
    "runs.sweep": "sweeps.folder",
    "tools.page": "report.page",
}


class AliasFinder:
    """Imports the module from its new place when an old path is asked for, and not before."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == __package__ and old in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{new}")
