"""Keeps a run's code in its folder, and names what has changed since."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files.limits import CODE_BYTES
from steadytrain.launch.sources import (
    Source,
    changed_files,
    differing_files,
    imported_sources,
    installed_packages,
    present_sources,
)
from steadytrain.runs.code import SCRIPT, KeptCode, Listed, does_the_same
from steadytrain.runs.folder import RunFolder
from steadytrain.runs.record import Start

log = logging.getLogger(__name__)


def name_changes(
    folder: RunFolder,
    way_out: str = "",
    build: Callable[..., Any] | None = None,
    checkpoint: str | None = None,
) -> list[str]:
    """Logs and returns the files that have changed since the run, or a step of it, trained. `way_out` ends the warning."""
    try:
        kept = KeptCode.of_checkpoint(folder, checkpoint)
    except UsageError as error:
        log.info("%s So changes to its code cannot be named.", error)
        return []
    if changed := changed_files(kept, present_sources(kept, build)):
        trained = "this run" if kept.number == folder.record().starts[-1].code else f"step {checkpoint}"
        log.warning("The code has changed since %s was trained: %s. %s", trained, ", ".join(changed), way_out)
    return changed


def edited_files(folder: RunFolder, build: Callable[..., Any] | None = None) -> list[str]:
    """Returns the changed files that forbid a repeat.

    The script that calls `fit` is not among them. What a run takes from it is in its fingerprint, and the rest, such
    as the plots after the call, may change.
    """
    try:
        kept = KeptCode.latest(folder)
    except UsageError:
        return []
    present = present_sources(kept, build)
    return [
        name
        for name in changed_files(kept, present)
        if (kept.files[name].module not in (None, _script_module()) or name == SCRIPT)
        and not (name in present and does_the_same(kept.content(name), present[name].content))
    ]


def _script_module() -> str | None:
    """Returns the name of the main module, if it was started as `python -m NAME`."""
    return getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)


class CodeKeeper:
    """Copies the code that a training process uses into the run's code/. `build` is src/train.py's function."""

    def __init__(self, folder: RunFolder, build: Callable[..., Any]) -> None:
        self._folder, self._build = folder, build
        self._kept: KeptCode | None = None
        self._modules, self._may_claim = 0, False
        imported_sources(build)  # Read them now, since the user may edit them while the data loads.

    def begin(self, start: Start, may_claim: bool) -> Start:
        """Keeps the present code, unless the latest version is the same, and returns the start with that noted."""
        numbers = [earlier.code for earlier in self._folder.record().starts if earlier.code is not None]
        try:
            latest = KeptCode.latest(self._folder)
        except UsageError:
            latest = KeptCode(self._folder, -1, {}, {})
        present, packages = present_sources(latest, self._build), installed_packages()
        is_new = latest.number < 0 or bool(differing_files(latest, present)) or packages != latest.packages
        self._kept = KeptCode(self._folder, self._free_number(numbers), {}, packages) if is_new else latest
        # What a stranger has listed must not become the user's own by being added to.
        self._may_claim = may_claim and (is_new or self._folder.owner.vouches_for(latest.signature))
        self._add(present, anew=is_new)
        return replace(start, code=self._kept.number, code_changes=changed_files(latest, present) or None)

    def _free_number(self, used: list[int]) -> int:
        """Returns the next version number, passing over whatever a killed start or the user has left in code/."""
        later = count(max(used, default=-1) + 1)
        return next(
            number
            for number in later
            if not any((self._folder.code / f"{number}{end}").exists() for end in ("", ".json"))
        )

    def add_late_imports(self) -> None:
        """Keeps the modules that have been imported since the code was last written."""
        if self._kept and len(sys.modules) != self._modules and not self._folder.is_lost():
            self._add(imported_sources(self._build))

    def write_again(self) -> None:
        """Writes all the code again, after the run's folder was lost and made anew."""
        if self._kept:
            present = present_sources(self._kept, self._build)
            self._kept = replace(self._kept, files={})
            self._add(present, anew=True)

    def _add(self, sources: dict[str, Source], anew: bool = False) -> None:
        """Keeps the sources that are not yet listed, smallest first. One that is left out keeps only its checksum."""
        assert self._kept is not None
        self._modules, files, contents = len(sys.modules), dict(self._kept.files), {}
        room = CODE_BYTES - sum(len(source.content) for name, source in sources.items() if name in files)
        for name in sorted(sources.keys() - files.keys(), key=lambda name: len(sources[name].content)):
            source = sources[name]
            reason = source.reason_to_leave_out
            if not reason and (room := room - len(source.content)) < 0:
                reason = f"the run's code would be larger than {CODE_BYTES // 2**20} MB"
            if reason:
                log.warning("%s is not kept with the run, only its checksum: %s.", source.home, reason)
            else:
                contents[name] = source.content
            files[name] = Listed(source.sha256, source.module, source.home, reason, imported=False)
        for name, source in sources.items():
            if not files[name].imported and source.was_imported:
                files[name] = replace(files[name], imported=True)
        if anew or files != self._kept.files:
            self._kept = replace(self._kept, files=files)
            self._kept.write(contents)
            if self._may_claim:
                self._folder.owner.claim([self._kept.signature])
