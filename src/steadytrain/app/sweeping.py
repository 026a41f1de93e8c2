"""Runs a sweep's jobs so that each costs only itself, and ends the sweep with its ranking."""

import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from steadytrain.app.arguments import added_policies, key_of, quoted
from steadytrain.app.checking import resolve
from steadytrain.app.console import report_error
from steadytrain.app.implied import sweep_criterion
from steadytrain.app.invocation import Invocation
from steadytrain.app.job import Job
from steadytrain.app.origins import trace_origins
from steadytrain.app.secrets import Secrets
from steadytrain.engine import Outcome
from steadytrain.engine.hardware import DEFAULT_THREADS
from steadytrain.engine.requests import stop_signals
from steadytrain.errors import UsageError, WriteError
from steadytrain.limits import SWEEP_JOBS, LimitError
from steadytrain.processes import Processes, under_torchrun
from steadytrain.redaction import redacted
from steadytrain.runs.best import Criterion
from steadytrain.runs.folder import refuse_url
from steadytrain.sweeps.folder import SweepFolder
from steadytrain.sweeps.leaderboard import publish_ranking

log = logging.getLogger(__name__)

# They say how the sweep is run, not what a job is.
_NOT_IDENTITY = ("run_dir", "launcher", "search", "trust", "until", "saved_code")


class SweepStart(Callback):
    """Claims the sweep's folder before Hydra writes to it. conf/hydra_settings.yaml names this."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        invocation = config.hydra.get("invocation") or Invocation()
        try:
            if under_torchrun():
                raise UsageError("A sweep cannot run under torchrun.")
            refuse_url(config.get("run_dir") or "")
            _check_size(config.hydra)
            sweep = SweepFolder(config.hydra.sweep.dir)
            sweep.claim(bool(config.get("trust")))
        except (UsageError, WriteError) as error:
            sys.exit(
                report_error(error, invocation.full_error)
            )  # Hydra turns a callback's other errors into warnings
        invocation.sweep = sweep
        log.info("Sweep folder: %s", sweep.path)
        for number in stop_signals():
            signal.signal(number, partial(_stop_sweep, sweep))


def _check_size(hydra: DictConfig) -> None:
    """Hydra's own sweeper lists every job before it starts one."""
    if not hydra.sweeper._target_.endswith("BasicSweeper"):
        return
    configured = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    given: Any = OmegaConf.to_container(hydra.overrides.task)
    sizes: dict[str, int] = {}
    for override in OverridesParser.create().parse_overrides([*configured, *given]):
        values: Any = override.value()
        size = 1
        if override.is_range_sweep():
            size = math.ceil((values.stop - values.start) / values.step)
        elif override.is_choice_sweep():
            size = len(values.list)
        sizes[override.get_key_element()] = size
    if (jobs := math.prod(sizes.values())) > SWEEP_JOBS:
        raise LimitError("The sweep", f"it has {jobs:,} jobs, and the most is {SWEEP_JOBS:,}")


def _stop_sweep(sweep: SweepFolder, number: int, frame: object) -> None:
    """Between jobs, or while they run in child processes: lets those save, and then leaves."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sweep.stop_marker.touch()
    children = {child.pid: child for child in psutil.Process().children(recursive=True)}
    told: set[int] = set()
    while running := [job.pid for job in sweep.jobs() if job.pid in children and job.folder.lock.is_held()]:
        for pid in set(running) - told:
            with suppress(psutil.NoSuchProcess):
                # Not SIGINT: the terminal may have sent one, and a second does not save.
                children[pid].terminate()
            told.add(pid)
        time.sleep(0.05)
    sys.exit(128 + number)


def run_sweep_job(
    cfg: DictConfig, train: Callable[[Job], Outcome], own_keys: Collection[str], invocation: Invocation
) -> float | None:
    hydra = HydraConfig.get()
    sweep = SweepFolder(hydra.sweep.dir)
    if sweep.stop_marker.exists():
        return None
    Secrets(cfg)  # reading the overrides resolves some of them
    overrides = [
        redacted(override) for override in hydra.overrides.task if key_of(override) not in _NOT_IDENTITY
    ]
    if cfg.get("branch"):  # which Hydra was given as a config, not as an override
        overrides.insert(0, f"branch={quoted(cfg.branch)}")
    entry = {"program": invocation.program, "invocation": invocation.new_folder}
    path = sweep.enter(overrides, **entry)
    try:
        added = {name for override in overrides for name in added_policies(override)}
        if dropped := added - set(cfg.get("policy") or ()):
            name = min(dropped)
            raise UsageError(
                f"Hydra dropped +policy={name}, as the experiment overrides the list. Write +policy@policy.{name}={name}."
            )
        origins = trace_origins(cfg, overrides, invocation)
        job = Job(resolve(cfg), path, Processes(), invocation, origins)
        outcome = job.execute(train, own_keys)
    except Exception as error:
        report_error(error, invocation.full_error)
        sweep.enter(overrides, error=redacted(str(error)), **entry)
        return sweep_criterion(cfg).worst
    if outcome.status == "interrupted":
        _leave(
            outcome, job, in_parallel="joblib" in hydra.launcher._target_ and os.getpid() != invocation.pid
        )
        return None
    return objective(job, outcome)


def _leave(outcome: Outcome, job: Job, in_parallel: bool) -> None:
    if "SUBMITIT_EXECUTOR" in os.environ and (signal.SIGUSR2 in job.signals.received or not outcome.signal):
        signal.raise_signal(signal.SIGUSR2)  # the job is saved; submitit's own handler now requeues it
    if not in_parallel:  # an exit in one of joblib's workers would kill the others while they save
        sys.exit(outcome.exit_code)


def objective(job: Job, outcome: Outcome) -> float:
    """A job without a result gets the worst value, so that a search steers away from it and goes on."""
    best = job.folder.record().get("best")
    if outcome.exit_code == 0 and best:
        return float(best["value"])
    return Criterion.of(job.config).worst


def finish_sweep(invocation: Invocation, code: int) -> int:
    """Prints the ranking, if this command was a sweep, and returns the exit code."""
    if (sweep := invocation.sweep) is None:
        return code
    jobs = [job for job in sweep.jobs() if job.invocation == invocation.new_folder]
    if jobs and all(job.refused for job in jobs):
        sweep.lock.release()
        return 2
    statuses = {"failed" if job.refused else job.status for job in jobs}
    try:
        if sweep.jobs():
            print(publish_ranking(sweep, DEFAULT_THREADS))
    except WriteError as error:
        code = code or report_error(error, invocation.full_error)
    sweep.lock.release()
    unfinished = bool(statuses & {"interrupted", "running"})
    if code > 3 or unfinished:
        command = invocation.command or ""
        log.info(
            "The sweep is unfinished. To continue:\n  %s",
            command if "run_dir=" in command else f"{command} run_dir={Path(sweep.path)}",
        )
    return code or (1 if "failed" in statuses else 75 if unfinished else 3 if "diverged" in statuses else 0)
