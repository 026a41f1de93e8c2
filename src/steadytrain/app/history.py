"""A run's past, as the stretches of steps that were taken with one config, code and number of threads and processes."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.app.components import Config
from steadytrain.app.saved_config import read_config
from steadytrain.app.weights import choose_checkpoint
from steadytrain.errors import UsageError
from steadytrain.loggers.metrics import read_metrics
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import ENDED, starts_in, step_folders


@dataclass(frozen=True)
class Stretch:
    """It lasts until the next one starts. Resumes that changed nothing lie within it."""

    index: int  # of its start among the run's: 0 for the first, then the resumes
    start: dict[str, Any]  # what run.json says of that
    config: Config
    revision: int

    @property
    def step(self) -> int:
        return self.start.get("step", 0)

    @property
    def validated(self) -> bool:
        """False if a signal had cut off the validation of that step, which is then this stretch's."""
        return not self.start.get("validation_due")

    @property
    def conditions(self) -> tuple[Any, ...]:
        keys = ("code", "threads", "processes", "device")
        return self.revision, self.is_by_fit, *map(self.start.get, keys)

    @property
    def is_by_fit(self) -> bool:
        return str(self.start.get("command")).startswith("steadytrain.fit")


class History:
    """Read from run.json and configs/. It builds nothing, so it needs no trust."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.record = folder, folder.record()
        self.starts = starts_in(self.record)
        if not self.starts:
            raise UsageError(
                f"{folder.path} has no record of its start: it never began, or run.json was deleted."
            )
        self.has_ended = self.record.get("status") in ENDED
        self.stretches: list[Stretch] = []
        for index, config in enumerate(self._configs()):
            revision = sum(bool(start.get("changes")) for start in self.starts[: index + 1])
            new = Stretch(index, self.starts[index], config, revision)
            # What came after the checkpoint that a resume starts from is no part of the run.
            earlier = [one for one in self.stretches if (one.step, one.validated) < (new.step, new.validated)]
            self.stretches = (
                earlier if earlier and earlier[-1].conditions == new.conditions else [*earlier, new]
            )

    def _configs(self) -> list[Config]:
        folder = self.folder
        configs = [read_config(folder.standing_config)]
        for index in range(len(self.starts) - 1, 0, -1):
            before, later = configs[0], configs[0]
            if changes := self.starts[index]["changes"]:
                path = folder.config_before(index)
                before = read_config(path) if path.exists() else _undone(later, changes)
                sizes = {key: before["data"][key] for key in before["data"].keys() & {"eval_batch_size"}}
                before["data"] = later["data"] | sizes  # it is read from where it lies now
            configs.insert(0, before)
        return configs

    @cached_property
    def last_step(self) -> int:
        """Of an unfinished run, the last that was saved or logged."""
        if self.has_ended:
            return self.record["step"]
        logged = (line["step"] for line in read_metrics(self.folder.metrics))
        return max(max(logged, default=0), *step_folders(self.folder.checkpoints), 0)

    def at(self, step: int) -> Stretch:
        """That which goes on from this step."""
        return [one for one in self.stretches if one.step <= step][-1]


def _undone(config: Config, changes: Mapping[str, Mapping[str, Any]]) -> Config:
    """For a run that did not keep its earlier configs. A key that had no value is taken to have been null."""
    config = copy.deepcopy(config)
    for key, change in changes.items():
        *parents, last = key.split(".")
        node = config
        for name in parents:
            node[name] = node[name] if isinstance(node.get(name), dict) else {}
            node = node[name]
        leaf: Any = int(last) if last.isdigit() else last  # an epoch, in a schedule
        node[leaf] = float(change["from"]) if change["from"] in ("inf", "-inf") else change["from"]
    return _without_additions(config, "", changes)


def _without_additions(node: Any, prefix: str, changes: Mapping[str, Any]) -> Any:
    """A map of nothing but such nulls was not there; nor was a null in a schedule."""
    if not isinstance(node, dict) or not node:
        return node
    node = {name: _without_additions(child, f"{prefix}{name}.", changes) for name, child in node.items()}
    node = {name: child for name, child in node.items() if not (isinstance(name, int) and child is None)}
    was_touched = any(key.startswith(prefix) for key in changes)
    return None if was_touched and all(child is None for child in node.values()) else node


class BranchPoint(NamedTuple):
    """What `branch=RUN@STEP` means."""

    name: str  # with the whole path, and the step as a number
    source: RunFolder  # of the config and the code: the parent, or the branch once it has been made
    config: Config
    code: int | None


def find_point(given: str, run_dir: str | None, trust: bool) -> BranchPoint:
    path, which = split_point(given)
    made = RunFolder(run_dir) if run_dir and RunFolder(run_dir).config.is_file() else None
    branch = RunFolder.existing(made.path, trust, to_resume=True).record().get("branch", {}) if made else {}
    if made and branch.get("parent") == path and (not which.isdigit() or int(which) == branch["step"]):
        last = History(made).stretches[-1]
        return BranchPoint(f"{path}@{branch['step']}", made, last.config, last.start.get("code"))
    history = History(RunFolder.existing(path, trust))
    if not (which.isdigit() or which in ("best", "last")):
        raise UsageError(f"branch={given}: after the @ comes a step, best or last.")
    step = int(which) if which.isdigit() else choose_checkpoint(history.folder, which).step
    if step > history.last_step:
        raise UsageError(f"branch={given}: that run has reached only step {history.last_step}.")
    stretch = history.at(step)
    return BranchPoint(f"{path}@{step}", history.folder, stretch.config, stretch.start.get("code"))


def split_point(given: str) -> tuple[str, str]:
    """The parent's whole path, and the step as it was written."""
    path, _, which = given.rpartition("@")
    if not path or Path(given).expanduser().is_dir():
        raise UsageError(f"branch takes RUN@STEP, as in branch={given}@100, or @best or @last.")
    return os.path.realpath(RunFolder(path).path), which
