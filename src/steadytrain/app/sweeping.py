"""Runs a sweep's jobs so that each costs only itself, and ends the sweep with its ranking."""

import gc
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

from steadytrain.app.arguments import added_policies
from steadytrain.app.checking import resolve
from steadytrain.app.composing import settle
from steadytrain.app.console import report_error
from steadytrain.app.dependencies import refusal_of_sweep
from steadytrain.app.grid import identity_of
from steadytrain.app.implied import sweep_criterion
from steadytrain.app.invocation import Invocation
from steadytrain.app.job import Job
from steadytrain.app.keeping_code import edited_files
from steadytrain.app.paths import refuse_folder_in_data
from steadytrain.app.secrets import Secrets
from steadytrain.app.sweepers import checked_plan, install_sweeper
from steadytrain.engine import Outcome, Trainer
from steadytrain.engine.hardware import DEFAULT_THREADS
from steadytrain.engine.pause_score import best_at_pause
from steadytrain.engine.requests import stop_signals
from steadytrain.errors import UsageError, WriteError
from steadytrain.files import sha256
from steadytrain.limits import SWEEP_JOBS, LimitError
from steadytrain.processes import Processes, end_with, under_torchrun
from steadytrain.redaction import redacted
from steadytrain.runs.best import Criterion
from steadytrain.runs.folder import refuse_url
from steadytrain.sweeps.folder import SweepFolder, has_reached
from steadytrain.sweeps.leaderboard import Leaderboard

log = logging.getLogger(__name__)


class SweepStart(Callback):
    """Claims the sweep's folder before Hydra writes to it. conf/hydra_settings.yaml names this."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        invocation = config.hydra.get("invocation") or Invocation()
        try:
            if under_torchrun():
                raise UsageError("A sweep cannot run under torchrun.")
            refuse_url(config.get("run_dir") or "")
            Secrets(config)  # multirun.yaml and submitit's files are written from this config
            if install_sweeper(config.hydra.sweeper):
                _check_grid(config.hydra)
            if OmegaConf.is_interpolation(config.hydra.sweep, "subdir") or config.hydra.sweep.subdir != ".":
                log.warning("hydra.sweep.subdir has no effect: a job's folder is named by its overrides.")
            sweep = SweepFolder(config.hydra.sweep.dir)
            if not sweep.exists():
                unresolved: Any = OmegaConf.to_container(config)
                refuse_folder_in_data(unresolved, sweep.path)
            sweep.claim(bool(config.get("trust")))
            _refuse_other_code(sweep)
        except (UsageError, WriteError) as error:
            sys.exit(
                report_error(error, invocation.full_error)
            )  # Hydra turns a callback's other errors into warnings
        invocation.sweep = sweep
        log.info("Sweep folder: %s", sweep.path)
        for number in stop_signals():
            signal.signal(number, partial(_stop_sweep, sweep))


def _refuse_other_code(sweep: SweepFolder) -> None:
    """Jobs that kept the same code are asked once."""
    begun = (job.folder for job in sweep.jobs() if job.scored_steps or job.score() is not None)
    by_code = {frozenset(map(sha256, folder.code.glob("*.json"))): folder for folder in begun}
    if edited := sorted({name for folder in by_code.values() for name in edited_files(folder)}):
        sweep.lock.release()
        raise refusal_of_sweep(sweep.path, edited)


def _check_grid(hydra: DictConfig) -> None:
    """Its jobs are all listed before one starts."""
    if "keep" in hydra.sweeper:
        checked_plan(hydra.sweeper.keep, hydra.sweeper.first_steps)
    configured = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    given: Any = OmegaConf.to_container(hydra.overrides.task)
    sizes: dict[str, int] = {}
    for override in OverridesParser.create().parse_overrides([*configured, *given]):
        values: Any = override.value()
        size = 1
        if override.is_interval_sweep():
            raise UsageError(
                f"{override.input_line}: a grid needs a list of values. For an interval, use search=optuna."
            )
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


class _SweptJob(Job):
    """Where `until` pauses it, it records its score, by which the sweep compares it with the others."""

    def _outcome_without_work(self, record: dict[str, Any]) -> Outcome | None:
        until = self.config.get("until")
        is_there = until is not None and has_reached(self.folder, record, until)
        return super()._outcome_without_work(record) or (Outcome("paused") if is_there else None)

    def run(self, trainer: Trainer) -> Outcome:
        trainer.at_pause = partial(self._record_score, trainer)
        return super().run(trainer)

    def _record_score(self, trainer: Trainer) -> None:
        if (step := trainer.progress.step) != self.config.get("until"):
            return  # a branch pauses where its parent's config changed
        best = best_at_pause(trainer)
        if not trainer.requests.pause:  # or a signal has cut the validation off
            scores = self.folder.record().get("scores", {})
            self.folder.update(scores={**scores, str(step): best and best["value"]})


def run_sweep_job(
    cfg: DictConfig, train: Callable[[Job], Outcome], own_keys: Collection[str], invocation: Invocation
) -> float | None:
    hydra = HydraConfig.get()
    sweep = SweepFolder(hydra.sweep.dir)
    if sweep.stop_marker.exists():
        return None
    in_parallel = "joblib" in hydra.launcher._target_ and os.getpid() != invocation.pid
    if in_parallel:
        end_with(invocation.pid)
    if os.environ.get("SUBMITIT_EXECUTOR") == "local" and not hydra.launcher.get("gpus_per_node"):
        _show_gpus(invocation.visible_gpus)
    gc.collect()  # a trainer's parts refer to one another, so the last job's model waits for this
    Secrets(cfg)
    overrides = identity_of(cfg, hydra.overrides.task)
    entry = {"program": invocation.program, "invocation": invocation.new_folder}
    path = sweep.enter(overrides, **entry)
    try:
        added = {name for override in overrides for name in added_policies(override)}
        if dropped := added - set(cfg.get("policy") or ()):
            name = min(dropped)
            raise UsageError(
                f"Hydra dropped +policy={name}, as the experiment overrides the list. Write +policy@policy.{name}={name}."
            )
        secrets = settle(cfg, overrides, invocation)
        job = _SweptJob(resolve(cfg), path, Processes(), invocation, secrets)
        outcome = job.execute(train, own_keys)
    except Exception as error:
        report_error(error, invocation.full_error)
        sweep.enter(overrides, error=redacted(str(error)), **entry)
        return sweep_criterion(cfg).worst
    if outcome.status == "failed":
        sweep.note_failure(path, outcome.reason)
    if outcome.status == "interrupted":
        _leave(outcome, job, in_parallel)
        return None
    return objective(job, outcome)


def _show_gpus(visible: str | None) -> None:
    """submitit hides every GPU from a local job that has not asked for one. It gets those of the command instead."""
    if visible is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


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
    sweep.warn_of_unlisted_jobs()
    try:
        every_job = sweep.jobs()
    except UsageError as error:
        return report_error(error, invocation.full_error)
    jobs = [job for job in every_job if job.invocation == invocation.new_folder]
    if all(job.refused for job in jobs) and (jobs or code == 2):
        sweep.lock.release()
        return 2
    # What has become of a job since it was dropped is no part of this sweep.
    own = [job for job in jobs if job.dropped_at is None or job.is_lost(job.dropped_at)]
    statuses = {"failed" if job.refused else job.status for job in own}
    try:
        if every_job:
            board = Leaderboard(every_job)
            print(board.summary(DEFAULT_THREADS))
            board.publish(sweep)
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
