"""Splits a run's past into stretches, each with one config, code, device and number of threads and processes."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.config.components import Config
from steadytrain.config.saved import read_config
from steadytrain.errors import UsageError
from steadytrain.loggers.metrics import read_metrics
from steadytrain.runs import RunFolder, migrate
from steadytrain.runs.best import choose_checkpoint
from steadytrain.runs.folder import step_folders
from steadytrain.runs.record import Start


@dataclass(frozen=True)
class Stretch:
    """The steps from one start until the next that changed the conditions. Other resumes lie within it."""

    index: int  # of its start among the run's: 0 for the first, then the resumes
    start: Start
    config: Config
    revision: int  # how often resumes had changed the config by then

    @property
    def step(self) -> int:
        """The step from which the stretch goes on."""
        return self.start.step

    @property
    def validated(self) -> bool:
        """False if a signal had cut off the validation of `step`, which then belongs to this stretch."""
        return not self.start.validation_due

    @property
    def conditions(self) -> tuple[Any, ...]:
        """What must stay the same for a resume to be part of this stretch."""
        start = self.start
        return self.revision, self.is_by_fit, start.code, start.threads, start.processes, start.device

    @property
    def is_by_fit(self) -> bool:
        """Whether `steadytrain.fit` trained the stretch, and not the command line."""
        return str(self.start.command).startswith("steadytrain.fit")


class History:
    """A run's stretches, as run.json and configs/ record them. It builds nothing, so it needs no trust."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.record = folder, folder.record()
        self.starts = self.record.starts
        if not self.starts:
            raise UsageError(
                f"{folder.path} has no record of its start: it never began, or run.json was deleted."
            )
        self.has_ended = self.record.has_ended
        self.stretches: list[Stretch] = []
        for index, config in enumerate(self._configs()):
            revision = sum(bool(start.changes) for start in self.starts[: index + 1])
            new = Stretch(index, self.starts[index], config, revision)
            # What came after the checkpoint that a resume starts from is no part of the run.
            earlier = [old for old in self.stretches if (old.step, old.validated) < (new.step, new.validated)]
            self.stretches = (
                earlier if earlier and earlier[-1].conditions == new.conditions else [*earlier, new]
            )

    def _configs(self) -> list[Config]:
        """Returns the config of each start, working back from the present one."""
        folder = self.folder
        configs = [read_config(folder.standing_config)]
        for index in range(len(self.starts) - 1, 0, -1):
            before, later = configs[0], configs[0]
            if changes := self.starts[index].changes:
                path = folder.config_before(index)
                before = read_config(path) if path.exists() else migrate.config_before(later, changes)
                sizes = {key: before["data"][key] for key in before["data"].keys() & {"eval_batch_size"}}
                before["data"] = later["data"] | sizes  # it is read from where it lies now
            configs.insert(0, before)
        return configs

    @cached_property
    def last_step(self) -> int:
        """The step at which the run ended, or for an unfinished run the last that was saved or logged."""
        if self.has_ended:
            return self.record.step
        logged = (line["step"] for line in read_metrics(self.folder.metrics))
        return max(max(logged, default=0), *step_folders(self.folder.checkpoints), 0)

    def at(self, step: int) -> Stretch:
        """Returns the stretch that goes on from this step."""
        return [stretch for stretch in self.stretches if stretch.step <= step][-1]


class BranchPoint(NamedTuple):
    """The step that `branch=RUN@STEP` names, with the config and the version of the code that go on from it."""

    name: str  # with the whole path, and the step as a number
    source: RunFolder  # of the config and the code: the parent, or the branch once it has been made
    config: Config
    code: int | None


def find_point(given: str, run_dir: str | None, trust: bool) -> BranchPoint:
    """Resolves RUN@STEP, RUN@best or RUN@last. If `run_dir` already holds the branch, its step and config count."""
    path, which = split_point(given)
    made = RunFolder(run_dir) if run_dir and RunFolder(run_dir).config.is_file() else None
    branch = RunFolder.existing(made.path, trust, to_resume=True).record().branch if made else None
    if made and branch and branch.parent == path and (not which.isdigit() or int(which) == branch.step):
        last = History(made).stretches[-1]
        return BranchPoint(f"{path}@{branch.step}", made, last.config, last.start.code)
    history = History(RunFolder.existing(path, trust))
    if not (which.isdigit() or which in ("best", "last")):
        raise UsageError(f"branch={given}: after the @ comes a step, best or last.")
    step = int(which) if which.isdigit() else choose_checkpoint(history.folder, which).step
    if step > history.last_step:
        raise UsageError(f"{path} has no step {step}: it has reached only step {history.last_step}.")
    stretch = history.at(step)
    return BranchPoint(f"{path}@{step}", history.folder, stretch.config, stretch.start.code)


def split_point(given: str) -> tuple[str, str]:
    """Splits RUN@STEP into the parent's absolute path, and the step as it was written."""
    path, _, which = given.rpartition("@")
    if not path or Path(given).expanduser().is_dir():
        raise UsageError(f"branch takes RUN@STEP, as in branch={given}@100, or @best or @last.")
    return os.path.realpath(RunFolder(path).path), which
