"""Finds src/train.py and conf/ for `steadytrain train`: the checkout's, or the copies that a wheel carries."""

import importlib.util
from pathlib import Path
from types import ModuleType

COMMAND = "steadytrain train"

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE / "_app" if (_PACKAGE / "_app").exists() else _PACKAGE.parents[1]


def load_script(name: str) -> ModuleType:
    """Runs src/train.py as a module of this name. As "__main__", it trains."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "src" / "train.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
