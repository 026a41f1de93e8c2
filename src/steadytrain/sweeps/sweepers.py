"""Two sweepers for Hydra: a grid that launches only the jobs with something to do, and successive halving."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from steadytrain.errors import UsageError
from steadytrain.runs.folder import REPEAT_KEYS
from steadytrain.sweeps import halving
from steadytrain.sweeps.folder import SweepFolder, SweepJob, has_reached, settings_of
from steadytrain.sweeps.grid import GridJob, look_at, refuse_other_data

log = logging.getLogger(__name__)

# Hydra takes a plugin only from its own namespace. A file there would be imported, with torch, by every Hydra program
# of the environment, so this module takes the name only once a sweep starts.
_NAMESPACE = "hydra_plugins.steadytrain"
# Overrides of these may change how many steps a run has.
_LENGTH_GROUPS = ("data", "trainer", "experiment", "debug")


def install_sweeper(sweeper: DictConfig) -> bool:
    """Puts our grid in the place of Hydra's. Returns whether the sweeper is one of ours."""
    if sweeper._target_ == f"{BasicSweeper.__module__}.{BasicSweeper.__name__}":
        sweeper._target_ = f"{_NAMESPACE}.{Grid.__name__}"
    namespace = _NAMESPACE.partition(".")[0]
    if namespace not in sys.modules:  # Hydra has imported it, if any plugin is installed
        sys.modules[namespace] = module_from_spec(ModuleSpec(namespace, None, is_package=True))
    sys.modules[_NAMESPACE] = sys.modules[__name__]
    for ours in Grid, Halving:
        Plugins.instance().register(ours)
    return sweeper._target_.startswith(f"{_NAMESPACE}.")


class Grid(Sweeper):
    """Runs every combination as Hydra's own sweeper does, but does not launch the jobs that are already done."""

    __module__ = _NAMESPACE

    def __init__(self, max_batch_size: int | None, params: Mapping[str, str] | None = None) -> None:
        self._batch_size, self._params = max_batch_size, params or {}
        self._launched = 0

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Takes the sweep's config from Hydra, and builds the launcher."""
        self._config, self._loader = config, hydra_context.config_loader
        self._launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
        self._folder = SweepFolder(config.hydra.sweep.dir)
        self._invocation = config.hydra.invocation

    def sweep(self, arguments: list[str]) -> Any:
        """Expands the overrides into jobs, and launches those that have something to do."""
        words = [*(f"{key}={values}" for key, values in self._params.items()), *arguments]
        (grid,) = BasicSweeper.split_arguments(
            OverridesParser.create(self._loader).parse_overrides(words), None
        )
        OmegaConf.save(self._config, self._folder.path / "multirun.yaml")
        jobs = look_at(grid, self._config, self._loader, self._invocation)
        refuse_other_data(jobs, self._folder)
        return self._run(jobs)

    def _run(self, jobs: list[GridJob]) -> Any:
        return self._launch(jobs, None)

    def _launch(self, jobs: Sequence[GridJob], until: int | None) -> list[Sequence[JobReturn]]:
        """Launches the jobs that have not reached `until`. Without it, each goes as far as its own config says."""
        due, returns = [], []
        for job in jobs:
            if job.is_done(job.until if until is None else until):
                self._pass_over(job)
            else:
                due.append([*job.overrides, *([] if until is None else [f"++until={until}"])])
        for batch in BasicSweeper.split_overrides_to_chunks(due, self._batch_size) if due else ():
            returns.append(self._launcher.launch(batch, initial_job_idx=self._launched))
            self._launched += len(batch)
            for result in returns[-1]:
                _ = result.return_value  # which raises what the job did
        return returns

    def _pass_over(self, job: GridJob) -> None:
        assert job.identity is not None
        path = self._folder.enter(job.identity, self._invocation.program, self._invocation.new_folder)
        log.info("%s has come far enough; nothing to do.", path)


class _Unfinished(Exception):
    """A round cannot be decided yet."""


class Halving(Grid):
    """Runs a grid by successive halving, for `search=halving`. conf/search/halving.yaml explains the settings."""

    __module__ = _NAMESPACE

    def __init__(self, keep: Any, first_steps: Any, **grid: Any) -> None:
        super().__init__(**grid)
        self._keep, self._first_steps = checked_plan(keep, first_steps)

    def _run(self, jobs: list[GridJob]) -> None:
        self._jobs, settings = dict[Path, GridJob](), defaultdict(list)
        for job in jobs:
            if job.path is None or job.identity is None:
                raise UsageError(
                    f"Halving needs overrides that resolve outside a job: {' '.join(job.overrides)}"
                )
            if self._jobs.setdefault(job.path, job) is job:
                settings[_values(job, lambda key: key not in REPEAT_KEYS)].append(job.path)
        self._until = min((job.until for job in jobs if isinstance(job.until, int)), default=None)
        start = int(branch.rpartition("@")[2]) if (branch := self._config.get("branch")) else 0
        places = halving.survivors(len(settings), self._keep)
        with suppress(_Unfinished):
            first = Fraction(self._first_steps or 0)
            if places and not first:
                first = max(1, self._length(start) - start) * self._keep ** len(places)
            steps = [start + step for step in halving.pauses(first, self._keep, len(places))]
            halving.Rounds(self._folder, self._advance).run(list(settings.values()), steps, places)

    def _length(self, start: int) -> int:
        """Returns the steps of the longest run. Only a built job knows its own, so some start and pause at once."""
        alike, lengths = defaultdict(list), []
        for path, job in self._jobs.items():
            key = _values(job, lambda key: key not in REPEAT_KEYS and key.partition(".")[0] in _LENGTH_GROUPS)
            alike[key].append(path)
        waiting = list(alike.values())
        while waiting:
            tried = self._advance([paths[0] for paths in waiting], start)
            lengths += [_length_of(job) for job in tried if job.record.provenance]
            failed = (paths for paths, job in zip(waiting, tried, strict=True) if not job.record.provenance)
            waiting = [paths[1:] for paths in failed if paths[1:]]
        if not lengths:
            raise _Unfinished
        return max(lengths)

    def _advance(self, paths: Sequence[Path], step: int | None) -> list[SweepJob]:
        """Brings the jobs to the step, or with None to their end. Raises `_Unfinished` if the round must wait."""
        is_cut_off = self._until is not None and (step is None or self._until < step)
        if is_cut_off:
            log.info("Halving: until=%d pauses them before that.", self._until)
        self._launch([self._jobs[path] for path in paths], self._until if is_cut_off else step)
        if is_cut_off or self._folder.stop_marker.exists():
            raise _Unfinished
        jobs = [self._folder.job(path) for path in paths]
        if any(job.refused and job.record.provenance for job in jobs):
            log.warning(
                "Halving stops here: a job that had begun was refused, so its scores may not compare."
            )
            raise _Unfinished
        for job in jobs:
            has_ended = job.has_finished or job.has_broken_off
            if not (has_ended or (step is not None and has_reached(job.folder, job.record, step))):
                raise _Unfinished
            self._jobs[job.folder.path].is_unchanged = not job.refused
        return jobs


def checked_plan(keep: Any, first_steps: Any) -> tuple[Fraction, int | None]:
    """Checks halving's two settings, and returns them with `keep` as a fraction."""
    share = Fraction(0)
    with suppress(ValueError, ZeroDivisionError):
        share = Fraction(str(keep)).limit_denominator(1000)
    if not 0 < share < 1:
        raise UsageError(f"hydra.sweeper.keep must be a share between 0 and 1, such as 1/3, not {keep}.")
    if first_steps is not None and (type(first_steps) is not int or first_steps < 1):
        raise UsageError(
            f"hydra.sweeper.first_steps must be a whole number above 0, or null, not {first_steps}."
        )
    return share, first_steps


def _values(job: GridJob, counts: Callable[[str], bool]) -> tuple[tuple[str, str], ...]:
    """Returns the job's overrides, as keys and values, for the keys that `counts` accepts."""
    return tuple(item for item in settings_of(job.identity or ()).items() if counts(item[0]))


def _length_of(job: SweepJob) -> int:
    """Returns the steps that a job has planned, or else those that it has finished with."""
    if length := job.record.total_steps or (job.has_finished and job.record.step):
        return int(length)
    raise UsageError(
        "Halving cannot tell how many steps these runs have. Set trainer.max_steps, or hydra.sweeper.first_steps."
    )
