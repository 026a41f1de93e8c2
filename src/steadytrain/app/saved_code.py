"""`--saved-code`: makes this process import a run's kept source in the place of today's."""

import logging
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.runs.code import SCRIPT, KeptCode


class _KeptFinder:
    """A kept module's `__file__` is its original's, since code finds its data from there."""

    def __init__(self, kept: KeptCode) -> None:
        self.kept_in = kept.path  # by this name, other releases' code knows that it is the kept one
        self._files = {
            one.module: (name, one.home)
            for name, one in kept.files.items()
            if one.module and not one.left_out
        }
        self._packages = {
            module.rsplit(".", cut)[0] for module in self._files for cut in range(1, module.count(".") + 1)
        }

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if module not in self._files and module not in self._packages:
            return None
        elsewhere = [one for one in path or sys.path if not Path(one).is_relative_to(self.kept_in)]
        present = PathFinder.find_spec(module, elsewhere)
        if module in self._files:
            name, home = self._files[module]
            home = present.origin if present and present.origin else home
            loader = SourceFileLoader(module, str(self.kept_in / name))
            spec = spec_from_file_location(module, home, loader=loader)
            folders = [os.path.dirname(home)] if name.endswith("/__init__.py") else None
        else:  # a folder without __init__.py, or one whose own is not kept
            spec = present if present and present.origin else ModuleSpec(module, None)
            folders = list(present.submodule_search_locations or ()) if present else []
        if spec and folders is not None:
            spec.submodule_search_locations = [str(self.kept_in.joinpath(*module.split("."))), *folders]
        return spec


def code_in_use() -> Path | None:
    """The folder of the kept code that this process runs."""
    return next(
        (path for one in sys.meta_path if isinstance(path := getattr(one, "kept_in", None), Path)), None
    )


def kept_script() -> Path | None:
    folder = code_in_use()
    return folder / SCRIPT if folder and (folder / SCRIPT).exists() else None


def check_usable(kept: KeptCode, trust: bool, flag: str) -> None:
    if not (trust or kept.run.owner.vouches_for(kept.signature)):
        raise UsageError(
            f"The code in {kept.path} is not known as your own, and using it would run it. "
            f"If you trust whoever made this run, add {flag}."
        )
    if damaged := [
        name for name, one in kept.files.items() if not one.left_out and kept.content(name) is None
    ]:
        raise UsageError(f"{kept.path / damaged[0]} is missing or does not match its checksum.")


def switch_to(kept: KeptCode) -> None:
    """Whatever is imported after this is the kept version, this package included: import the entry point again."""
    packages = {one.module.partition(".")[0] for one in kept.files.values() if one.module}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    logging.getLogger().handlers.clear()  # the kept code adds its own
    sys.meta_path.insert(0, _KeptFinder(kept))
    # For a loader's workers, if they are spawned. Nothing may be written into the run's folder.
    sys.path.insert(0, str(kept.path))
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
