"""Finds src/train.py and conf/ for `steadytrain train`: the checkout's, or the copies that a wheel carries."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from steadytrain.runs.code import SCRIPT, kept_script

COMMAND = "steadytrain train"

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE / "_app" if (_PACKAGE / "_app").exists() else _PACKAGE.parents[1]


def script_path() -> Path:
    """Returns the path of src/train.py, or of the run's kept copy if saved code is in use."""
    return kept_script() or ROOT / SCRIPT


def load_script(name: str = "train_script") -> ModuleType:
    """Runs src/train.py as a module of this name. As "__main__", it trains."""
    source = script_path()
    spec = importlib.util.spec_from_file_location(
        name, ROOT / SCRIPT, loader=SourceFileLoader(name, str(source))
    )
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    if name != "__main__":  # Dataclasses and pickle look a class's module up by name.
        sys.modules[name] = module
    # Hydra finds conf/ from the file name in the compiled code, so a kept script is compiled under the original's.
    exec(compile(source.read_bytes(), ROOT / SCRIPT, "exec"), vars(module))
    return module
