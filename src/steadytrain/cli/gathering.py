"""Opens the runs and sweeps that a command has been given, or that lie in a folder that it has been given."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.errors import UsageError, import_optional
from steadytrain.ranking.results import Result
from steadytrain.runs import RunFolder
from steadytrain.runs.finding import run_folders


class Gathered(NamedTuple):
    """Runs and sweeps. No run is there twice."""

    runs: list[Result]  # those that are no job of the sweeps
    sweeps: dict[Any, list[Result]]  # the jobs of each `SweepFolder`

    @property
    def results(self) -> list[Result]:
        """The runs, and then all jobs."""
        return [*self.runs, *(job for jobs in self.sweeps.values() for job in jobs)]


def gather(given: Iterable[Path | str], trust: bool) -> Gathered:
    """Reads the records of all runs and sweeps at or under these paths, and raises for a path that has none."""
    folders = {folder.path.resolve(): folder for path in given for folder in _found_in(RunFolder(path))}
    sweeps = dict(_sweep_at(folder, trust) for folder in folders.values() if folder.holds_sweep())
    swept = {job.folder.path.resolve() for jobs in sweeps.values() for job in jobs}
    loose = [folder for place, folder in folders.items() if place not in swept and not folder.holds_sweep()]
    return Gathered([Result(RunFolder.existing(run.path, trust), run.record()) for run in loose], sweeps)


def _found_in(given: RunFolder) -> list[RunFolder]:
    found = [RunFolder(path) for path in run_folders(os.path.abspath(given.path), whole_sweeps=True)]
    if not found:
        raise UsageError(f"{given.path} is not a run folder, and holds no run or sweep.")
    if (given.path / "multirun.yaml").exists() and not given.holds_sweep():
        raise UsageError(
            f"{given.path} is a sweep whose .jobs/ is gone. Name the runs that it holds, as in {given.path / '*'}."
        )
    return found


def _sweep_at(folder: RunFolder, trust: bool) -> tuple[Any, list[Result]]:
    sweep = import_optional("sweeps.folder", "Reading a sweep").SweepFolder(folder.path)
    sweep.owner.check_links(trust)
    sweep.warn_of_unlisted_jobs()
    if not (jobs := sweep.jobs()):
        raise UsageError(f"No job of the sweep in {sweep.path} has started yet.")
    return sweep, jobs
